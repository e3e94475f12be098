"""What ``nvidia-smi nvlink`` prints, as signals."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_nvl.health.gpus import is_grace_blackwell
from slurm_nvl.model.rules import Signal

_RACK_LINKS = 18  # of a GB200 or GB300
_SLOW = 0.9  # of the speed of the node's fastest link
_RISES_REMEMBERED = 2 * 86_400  # seconds
_FEW_LINKS = 2  # if more links recover at once, the cause is a switch or a peer, not this node

_GPU = re.compile(r"^[^\S\n]*GPU\s+(\d+):", re.M)
_LINK = re.compile(r"Link \d+: (\S+(?: GB/s)?)")
_DOWN = re.compile(r"<?inactive>?|[0.]+ GB/s", re.I)
_RECOVERIES = re.compile(r"Link (\d+): (?:Total link recovery events|Recovery Errors): *(\d{1,20})")


def _by_gpu(text: str) -> dict[str, str]:
    parts = _GPU.split(text)
    sections = (" ".join(section.split()) for section in parts[2::2])
    return dict(zip(parts[1::2], sections, strict=True))


def nvlink_state(text: str, starting: bool, grace_blackwell: bool) -> Iterator[Signal]:
    """Read ``nvidia-smi nvlink -s``. On a board that we do not know, the best GPU is the measure.

    While the fabric is `starting`, as after a boot, a GPU may have no link up yet.
    """
    links = {gpu: _LINK.findall(lines) for gpu, lines in _by_gpu(text).items()}
    speeds = {gpu: list(filter(None, map(_speed, own))) for gpu, own in links.items()}
    # It may go to standard error, and is then not under the GPU that it is about.
    said_of_some_gpu = "all links are inactive" in " ".join(text.lower().split())
    if not links:
        yield Signal("unreadable-nvlink", "nvidia-smi lists no NVLinks")
    expected = _RACK_LINKS if grace_blackwell else max([1, *map(len, speeds.values())])
    fastest = max((speed for own in speeds.values() for speed in own), default=0)
    for gpu, up in speeds.items():
        down = sum(bool(_DOWN.fullmatch(link)) for link in links[gpu])
        has_none = (down >= expected and not up) or (said_of_some_gpu and not links[gpu])
        if has_none and not starting:
            yield Signal("fabric-no-links", f"fabric has no NVLink up for GPU {gpu}")
        elif len(up) < expected:
            yield Signal("nvlink-down", f"GPU {gpu} has {len(up)} of {expected} NVLinks up")
        elif min(up) < _SLOW * fastest:
            yield Signal(
                "nvlink-slow", f"GPU {gpu} has an NVLink at {min(up):g} of {fastest:g} GB/s"
            )


def _speed(link: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) GB/s", link)
    return float(found[1]) if found else 0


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


def saved_nvlinks(text: str, starting: bool) -> Iterator[Signal]:
    """Read what ``nvidia-smi nvlink -s`` has printed. One reading of ``-e`` shows no fault."""
    if re.search("GB/s|inactive", text, re.I) or not _RECOVERIES.search(" ".join(text.split())):
        yield from nvlink_state(text, starting, is_grace_blackwell(text))
