"""From sbatch's options and our hints to a decision."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from slurm_nvl.core.errors import Refused, UsageError, suggest
from slurm_nvl.core.segments import Decision, Parallelism, Request, decide
from slurm_nvl.core.settings import Config, Shape
from slurm_nvl.submit.options import NUMBER_HINTS, SWITCH_HINTS, CommandLine, checked_hint

MAX_NODES = 65_536

_VARIABLES = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_GRES": "gres",
    "SBATCH_SEGMENT_SIZE": "segment",
}
_HINT_VARIABLES = {f"NVL_{n.upper().replace('-', '_')}": n for n in (*NUMBER_HINTS, *SWITCH_HINTS)}


def merge(command: CommandLine, environment: Mapping[str, str], script: CommandLine) -> CommandLine:
    """The command line wins over the environment, and that over the script."""
    given = {name: text for name, text in environment.items() if text}
    options = {option: given[name] for name, option in _VARIABLES.items() if name in given}
    hints = {
        hint: checked_hint(hint, given[name], name)
        for name, hint in _HINT_VARIABLES.items()
        if name in given
    }
    return CommandLine(
        script.options | options | command.options,
        {name: value for name, value in (script.hints | hints | command.hints).items() if value},
        heterogeneous=command.heterogeneous or script.heterogeneous,
    )


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    """A notice for each NVL_ variable that is not a hint."""
    names = [name for name in environment if name.startswith("NVL_")]
    known = [name.lower() for name in _HINT_VARIABLES]
    return [
        f"{name} is not a hint, and is ignored: "
        + re.sub(r"nvl_\w+", lambda found: found[0].upper(), suggest(name, known))
        for name in sorted(set(names) - _HINT_VARIABLES.keys())
    ]


def judge(job: CommandLine, config: Config) -> Decision:
    """`sizes` is empty where the request does not tell its node count."""
    options, hints = job.options, job.hints
    numbers = {name: int(hints[name]) for name in NUMBER_HINTS if name in hints}
    shaped = bool(numbers) or "full-rack" in hints
    if "borrow" in hints and ("no-requeue" in options or job.heterogeneous):
        raise Refused(
            "a borrower must be a plain job that can be requeued: "
            "drop --nvl-borrow, or --no-requeue and any further components"
        )
    if job.heterogeneous:
        if shaped or "off" in hints:
            raise Refused(
                "hints cannot be given for a heterogeneous job: give each part a --segment"
            )
        return Decision((), None, "Slurm's plugin segments each part of a heterogeneous job")
    partitions = options["partition"].split(",") if options.get("partition") else [None]
    shapes = config.shapes_of(partitions)
    shape = min(shapes, key=lambda shape: (shape.slice, shape.gpus_per_node), default=config.rack)
    gpus = _gpus(options.get("gpus-per-node", "")) or _gres_gpus(options.get("gres", ""))
    sizes = _sizes(options, gpus, shape)
    own = _number(options.get("segment", "")) or None
    if "off" in hints:
        return Decision(sizes, own, "--nvl-off was given")
    if not shapes:
        notices = ("slurm-nvl does not manage this partition, so the hints do nothing",) * shaped
        return Decision(sizes, own, "the partition is not managed", notices)
    if not sizes:
        if shaped:
            raise Refused("the hints need the job's node count: add --nodes")
        return Decision((), own, "the job does not say how many nodes it needs")
    parallelism = Parallelism(**numbers) if numbers else None
    decision = decide(
        Request(sizes, own, parallelism, "full-rack" in hints, gpus), shape, config.submit
    )
    named = options.get("nodelist") or options.get("nodefile")
    if named and not (own or shaped) and (decision.segment or math.inf) < sizes[0]:
        notice = "a job that names its nodes gets no segments, so groups may straddle racks"
        return Decision(sizes, None, "the job names its nodes", (notice,))
    return decision


def _number(text: str) -> int:
    found = re.fullmatch(r"\s*\+?([0-9]{1,12})([km]?)\s*", text, re.I)
    return int(found[1]) << {"": 0, "k": 10, "m": 20}[found[2].lower()] if found else 0


def _gpus(text: str) -> int:
    """The total of a list such as ``gb200:4``."""
    return sum(_number(item.rpartition(":")[2]) for item in text.split(","))


def _gres_gpus(text: str) -> int:
    items = [item.removeprefix("gres/").split(":") for item in text.split(",")]
    return sum(_number(item[-1]) or 1 for item in items if item[0] == "gpu")


def _sizes(options: Mapping[str, str], gpus_per_node: int, shape: Shape) -> tuple[int, ...]:
    if "nodes" in options:
        return _listed_sizes(options["nodes"])
    tasks = _number(options.get("ntasks", ""))
    per_node = _number(options.get("ntasks-per-node") or options.get("tasks-per-node", ""))
    per_task = _gpus(options.get("gpus-per-task", ""))
    gpus_per_node = gpus_per_node or shape.gpus_per_node
    if tasks and (per_node or per_task):
        nodes = math.ceil(tasks / (per_node or max(1, gpus_per_node // per_task)))
    else:
        nodes = math.ceil(_gpus(options.get("gpus", "")) / gpus_per_node)
    return _listed_sizes(str(nodes)) if nodes else ()


def _listed_sizes(text: str) -> tuple[int, ...]:
    """Every count in ``32``, ``16-32``, ``16,32`` or ``16-64:16``."""
    sizes: set[int] = set()
    for item in text.split(",", 1000):
        found = re.fullmatch(r"([^-:]+)(?:-([^-:]+)(?::([^-:]+))?)?", item)
        first, last, step = (
            map(_number, (found[1], found[2] or found[1], found[3] or "1")) if found else (0, 0, 0)
        )
        if not (step and 0 < first <= last <= MAX_NODES):
            raise UsageError(
                f"--nodes is {text[:40]!r}: give a count from 1 to {MAX_NODES}, "
                "or a range such as 16-32"
            )
        sizes.update(range(first, last + 1, step))
    return tuple(sorted(sizes))
