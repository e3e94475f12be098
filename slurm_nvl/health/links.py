"""What the tools for NVLink, IMEX, InfiniBand and DCGM print, as signals."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_nvl.model.rules import Signal

_RACK_LINKS = 18
_RISES_REMEMBERED = 2 * 86_400  # seconds
_FEW_LINKS = 2  # if more links recover at once, the cause is a switch or a peer, not this node

_GPU = re.compile(r"^GPU (\d+):", re.M)
_RECOVERIES = re.compile(r"Link (\d+): (?:Total link recovery events|Recovery Errors): *(\d{1,20})")


def _by_gpu(text: str) -> dict[str, str]:
    parts = _GPU.split(text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def nvlink_state(text: str) -> Iterator[Signal]:
    """``nvidia-smi nvlink -s``, for GB200 and GB300 only: other boards have idle links."""
    gpus = _by_gpu(text)
    if not gpus:
        yield Signal("unreadable-nvlink", "nvidia-smi lists no NVLinks")
    for gpu, lines in gpus.items():
        if (up := len(re.findall(r"Link \d+: [\d.]*[1-9][\d.]* GB/s", lines))) < _RACK_LINKS:
            yield Signal("nvlink-down", f"GPU {gpu} has {up} of {_RACK_LINKS} NVLinks up")


def nvlink_recoveries(text: str, links: dict[str, list[int]], now: int) -> Iterator[Signal]:
    """``nvidia-smi nvlink -e``. A link is reported once its count of recoveries has risen twice.

    `links` is updated: for each link, its count and then the times of its last two rises.
    """
    counts = {
        f"link {link} of GPU {gpu}": int(count)
        for gpu, lines in _by_gpu(text).items()
        for link, count in _RECOVERIES.findall(lines)
    }
    if not counts:
        yield Signal("unreadable-nvlink", "nvidia-smi gives no NVLink recovery counts")
    risen = [link for link, count in counts.items() if count > (links.get(link) or [count])[0]]
    for link, count in counts.items():
        rises = links.get(link, [])[1:]
        if link in risen and len(risen) <= _FEW_LINKS:
            rises.append(now)
        rises = rises[-2:] if rises and now - rises[-1] < _RISES_REMEMBERED else []
        links[link] = [count, *rises]
        if len(rises) == 2:
            yield Signal("nvlink-recovering", f"{link} keeps recovering")


def imex(text: str, busy: bool) -> Iterator[Signal]:
    """``nvidia-imex-ctl -N``. Many sites start IMEX only for a job."""
    state = re.findall(r"^Domain State: *(\w+)", text, re.M)[-1:]
    own = re.search(r"^Node #\d+ +\* \S+ \* +- \*?(\w+)", text, re.M)
    stopped = re.search("(failed|unable) to (connect|read|open)|connection refused", text, re.I)
    if (own and own[1] == "UNAVAILABLE") or state == ["DOWN"] or (stopped and not state):
        yield Signal("imex-stopped-in-job" if busy else "imex-stopped", "IMEX is not running")
    elif state == ["DEGRADED"]:
        yield Signal("imex-degraded", "IMEX lacks some other node")
    elif state != ["UP"]:
        yield Signal("unreadable-imex", "nvidia-imex-ctl gives no domain state")


def infiniband(text: str, expected: int, were_active: list[str]) -> Iterator[Signal]:
    """Each port's state file, as ``grep -H`` prints it. A port that was never up is not in use."""
    found = re.findall(r"/([^/\n]+)/ports/(\d+)/state:\d+: (\w+)", text)
    active = [f"{card}:{port}" for card, port, state in found if state == "ACTIVE"]
    if len(active) < expected:
        yield Signal("ib-missing", f"{len(active)} of {expected} InfiniBand ports are active")
    elif down := [port for port in were_active if port not in active]:
        yield Signal("ib-down", f"InfiniBand port {down[0]} is no longer active")
    were_active += [port for port in active if port not in were_active]


def dcgm(text: str) -> Iterator[Signal]:
    """``dcgmi health -c``. It also counts a peer's link errors as failures."""
    overall = re.search(r"Overall Health\W+(Healthy|Warning|Failure)", text)
    if overall and overall[1] != "Healthy":
        yield Signal(f"dcgm-{overall[1].lower()}", f"DCGM reports a {overall[1].lower()}")
    elif re.search("watches not enabled|unable to (establish a )?connect", text, re.I):
        yield Signal("dcgm-off", "DCGM is not running, or has no health watches")
    elif not overall:
        yield Signal("unreadable-dcgm", "dcgmi gives no overall health")
