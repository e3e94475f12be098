"""A node's InfiniBand and RoCE ports, from /sys/class/infiniband, as signals."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.model.rules import Signal
from slurm_nvl.model.settings import HealthSettings

_FILES = (
    *("*/ports/*/state", "*/ports/*/link_layer", "*/ports/*/rate", "*/board_id"),
    *("*/ports/*/counters/link_downed", "*/device/net/*/carrier_down_count"),  # the last for RoCE
)
_LINE = re.compile(r"([^/\n]+)/(?:ports/(\d+)/(?:counters/)?|device/net/[^/\n]+/)?(\w+):(.*)")
_FLAPS, _FLAPS_WITHIN = 3, 86_400  # the second is in seconds


class Port(NamedTuple):
    active: bool
    is_ethernet: bool
    rate: int  # Gb/s, or 0
    downs: int | None  # since its counter was reset
    board: str


@dataclass
class PortHistory:
    """What has been seen of the ports since the last boot or repair. Keys are CARD:PORT."""

    active_ports: list[str] = field(default_factory=list)
    port_rates: dict[str, int] = field(default_factory=dict)  # the highest
    port_downs: dict[str, list[int]] = field(default_factory=dict)  # the count, and the last times


def files_in(folder: Path) -> list[Path]:
    return sorted(path for pattern in _FILES for path in folder.glob(pattern))


def read_ports(text: str) -> dict[str, Port]:
    """Read lines of PATH:VALUE, as ``grep -H`` prints them."""
    values: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for card, port, name, value in _LINE.findall(text):
        values[card, port].setdefault(name, value.strip())
    ports = {}
    for (card, number), own in values.items():
        if "state" in own:
            of_the_card = values.get((card, ""), {})
            is_ethernet = own.get("link_layer", "").lower() == "ethernet"
            downs = of_the_card.get("carrier_down_count") if is_ethernet else own.get("link_downed")
            ports[f"{card}:{number}"] = Port(
                bool(re.search(r"\bACTIVE", own["state"], re.I)),
                is_ethernet,
                _number(own.get("rate")) or 0,
                _number(downs),
                of_the_card.get("board_id", ""),
            )
    return ports


def port_signals(
    ports: Mapping[str, Port], settings: HealthSettings, history: PortHistory, now: int
) -> Iterator[Signal]:
    """Yield the signals, and update `history`. A port that was never up is unused."""
    named = [name if ":" in name else f"{name}:1" for name in settings.ports]
    # A node with no InfiniBand at all has RoCE.
    of_the_kind = [name for name in ports if not ports[name].is_ethernet] or list(ports)
    active = [name for name in ports if ports[name].active]
    working = set(active).intersection(of_the_kind)
    if missing := [name for name in named if name not in active]:
        yield Signal("ib-missing", f"fabric port {missing[0]} is not active")
    elif len(working) < settings.ib_ports:
        yield Signal("ib-missing", f"fabric has {len(working)} of {settings.ib_ports} ports active")
    elif down := [name for name in history.active_ports if name not in active]:
        yield Signal("ib-down", f"port {down[0]} is no longer active")
    history.active_ports += [name for name in active if name not in history.active_ports]
    needed = set(named or (working if settings.ib_ports else ())).intersection(active)
    for name in named or history.active_ports:
        if port := ports.get(name):
            twins = [ports[n].rate for n in needed if port.board and ports[n].board == port.board]
            yield from _rate(name, port, twins if name in needed else [], history)
            yield from _flaps(name, port, history, now)


def _rate(name: str, port: Port, twins: list[int], history: PortHistory) -> Iterator[Signal]:
    """Compare a port with its own best, and with the needed ports of the same model of card."""
    if port.active and port.rate:
        history.port_rates[name] = max(port.rate, history.port_rates.get(name, 0))
        if port.rate < (best := max([history.port_rates[name], *twins])):
            yield Signal("ib-slow", f"port {name} runs at {port.rate} of {best} Gb/s")


def _flaps(name: str, port: Port, history: PortHistory, now: int) -> Iterator[Signal]:
    if port.downs is not None:
        before, *times = history.port_downs.get(name) or [port.downs]
        times += [now] * min(port.downs - before, _FLAPS)
        times = [at for at in times[-_FLAPS:] if now - at < _FLAPS_WITHIN]
        history.port_downs[name] = [port.downs, *times]
        if len(times) == _FLAPS:
            yield Signal("ib-flapping", f"port {name} keeps going down")


def _number(text: str | None) -> int | None:
    found = re.match(r"[0-9]{1,18}", text or "")
    return int(found[0]) if found else None
