"""How many nodes a job asks for, whichever options it uses. lua/sizes.lua does the same."""

from __future__ import annotations

import math
from collections.abc import Mapping

from slurm_nvl.model.errors import HostlistError
from slurm_nvl.submit.options import Unreadable

MAX_NODES = 65_536


def number(text: str) -> int:
    """Parse one of Slurm's counts, which may end in k or m. Return 0 if it is not one."""
    text = text.strip().lower().removeprefix("+")
    digits, shift = (
        (text[:-1], {"k": 10, "m": 20}[text[-1]]) if text[-1:] in ("k", "m") else (text, 0)
    )
    return int(digits) << shift if digits.isascii() and digits.isdigit() and len(digits) < 13 else 0


def segment(options: Mapping[str, str]) -> int | None:
    """Return the user's own --segment, if any. Slurm takes 0, or an empty value, as none."""
    text = options.get("segment", "")
    digits = text.lstrip().removeprefix("+")
    if text and not (digits.isdigit() and digits.isascii() and len(digits) < 13):
        raise Unreadable(f"--segment is {text[:40]!r}: give a number of nodes, or leave it out")
    return number(digits) or None


def gpus_per_node(options: Mapping[str, str]) -> int:
    return _gpus(options.get("gpus-per-node", "")) or gpus_among(options.get("gres", ""))


def gpus_per_task(options: Mapping[str, str]) -> int:
    return _gpus(options.get("gpus-per-task", "")) or gpus_among(options.get("tres-per-task", ""))


def gpus_per_job(options: Mapping[str, str]) -> int:
    return _gpus(options.get("gpus", ""))


def tasks_per_gpu(options: Mapping[str, str]) -> int:
    return number(options.get("ntasks-per-gpu") or options.get("ntasks-per-tres", ""))


def node_counts(options: Mapping[str, str], node_gpus: int) -> tuple[int, ...]:
    """Return the node counts that the job accepts, in rising order.

    Empty if the count depends on something that is not known here, such as a node's CPUs.
    """
    tasks, fewest = number(options.get("ntasks", "")), needed(options, node_gpus)
    if "nodes" in options:
        sizes = listed(options["nodes"])
        if tasks:  # Slurm gives no node that would have no task
            sizes = tuple(size for size in sizes if size <= tasks) or (tasks,)
    else:
        least = max(fewest, named(options))
        sizes = listed(str(least)) if least else ()
    return tuple(size for size in sizes if size >= fewest) or sizes


def _gpus(text: str) -> int:
    """Return the total of a list such as ``gb200:4``."""
    return sum(number(item.rpartition(":")[2]) for item in text.split(","))


def gpus_among(text: str) -> int:
    """Count the GPUs in a list such as ``gpu:gb200:4,nic:1`` or ``cpu=8,gres/gpu=1``."""
    items = [item.replace("=", ":").replace("/", ":") for item in text.split(",")]
    parts = [item.removeprefix("gres:").split(":") for item in items]
    counts = [item[-1] for item in parts if item[0] == "gpu"]
    return sum(number(count) or 1 for count in counts if count != "0")  # no count means one GPU


def needed(options: Mapping[str, str], node_gpus: int) -> int:
    """Return the fewest nodes that have room for the job's tasks and GPUs, or 0 if unknown."""
    node_gpus = gpus_per_node(options) or node_gpus
    per_task, per_gpu = gpus_per_task(options), tasks_per_gpu(options)
    gpus, tasks = gpus_per_job(options), number(options.get("ntasks", ""))
    tasks = tasks or (gpus // per_task if per_task else gpus * per_gpu)
    room = [number(options.get("ntasks-per-node", "")), node_gpus * per_gpu]
    room.append(per_task and max(1, node_gpus // per_task))
    if "gpus-per-socket" in options:
        return 0
    return max(math.ceil(gpus / node_gpus), *(each and math.ceil(tasks / each) for each in room))


def named(options: Mapping[str, str]) -> int:
    """Return how many nodes -w or -F names."""
    text = options.get("nodefile") or options.get("nodelist")
    if not text:
        return 0
    from slurm_nvl.model.hostlist import expand  # slow to import, and rarely needed

    try:
        if "nodefile" in options or "/" in text:
            with open(text, errors="replace") as file:
                lines = file.read(2**24).splitlines()
            text = ",".join(line.partition("#")[0].partition("*")[0] for line in lines)
        return len(expand(text))
    except (OSError, HostlistError) as error:
        raise Unreadable(f"cannot count the nodes named: {error}") from None


def listed(text: str) -> tuple[int, ...]:
    """Return every count in ``32``, ``16-32``, ``16,32`` or ``16-64:16``.

    Slurm leaves out the upper end of a range that has a step, so the last of these ends at 48.
    """
    sizes: set[int] = set()
    for item in text.split(",", 100):
        span, _, step = item.partition(":")
        low, dash, high = span.partition("-")
        first, last, stride = number(low), number(high if dash else low), number(step or "1")
        if step:
            last -= 1
        if not (stride and 0 < first <= last <= MAX_NODES):
            raise Unreadable(
                f"--nodes is {text[:40]!r}: give a count from 1 to {MAX_NODES}, "
                "or a range such as 16-32"
            )
        sizes.update(range(first, last + 1, stride))
    return tuple(sorted(sizes))
