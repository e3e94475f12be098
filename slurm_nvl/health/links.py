"""What the tools for NVLink and InfiniBand print, as signals."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_nvl.model.rules import Signal

_RACK_LINKS = 18
_RISES_REMEMBERED = 2 * 86_400  # seconds
_FEW_LINKS = 2  # if more links recover at once, the cause is a switch or a peer, not this node

_GPU = re.compile(r"^[^\S\n]*GPU\s+(\d+):", re.M)
_RECOVERIES = re.compile(r"Link (\d+): (?:Total link recovery events|Recovery Errors): *(\d{1,20})")


def _by_gpu(text: str) -> dict[str, str]:
    parts = _GPU.split(text)
    sections = (" ".join(section.split()) for section in parts[2::2])
    return dict(zip(parts[1::2], sections, strict=True))


def nvlink_state(text: str, starting: bool = False) -> Iterator[Signal]:
    """Read ``nvidia-smi nvlink -s``, for GB200 and GB300 only: other boards have idle links.

    While the fabric is `starting`, as after a boot, a GPU may have no link up yet.
    """
    gpus = _by_gpu(text)
    # It may go to standard error, and is then not under the GPU that it is about.
    said_of_some_gpu = "all links are inactive" in " ".join(text.lower().split())
    if not gpus:
        yield Signal("unreadable-nvlink", "nvidia-smi lists no NVLinks")
    for gpu, lines in gpus.items():
        links = re.findall(r"Link \d+: (\S+(?: GB/s)?)", lines)
        up = sum(bool(re.fullmatch(r"[\d.]*[1-9][\d.]* GB/s", link)) for link in links)
        down = sum(bool(re.fullmatch(r"<?inactive>?|[0.]+ GB/s", link, re.I)) for link in links)
        if not starting and (down == _RACK_LINKS or (said_of_some_gpu and not links)):
            yield Signal("fabric-no-links", f"fabric has no NVLink up for GPU {gpu}")
        elif up < _RACK_LINKS:
            yield Signal("nvlink-down", f"GPU {gpu} has {up} of {_RACK_LINKS} NVLinks up")


def nvlink_recoveries(text: str, links: dict[str, list[int]], now: int) -> Iterator[Signal]:
    """Read ``nvidia-smi nvlink -e``, and report each link whose recoveries have risen twice.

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


def infiniband(text: str, expected: int, were_active: list[str]) -> Iterator[Signal]:
    """Read the ports' states, as ``grep -H`` prints them. A port that was never up is unused."""
    found = re.findall(r"/([^/\n]+)/ports/(\d+)/state:\d+: (\w+)", text)
    active = [f"{card}:{port}" for card, port, state in found if state == "ACTIVE"]
    if len(active) < expected:
        yield Signal("ib-missing", f"{len(active)} of {expected} InfiniBand ports are active")
    elif down := [port for port in were_active if port not in active]:
        yield Signal("ib-down", f"InfiniBand port {down[0]} is no longer active")
    were_active += [port for port in active if port not in were_active]
