"""nvl-srun's command line, where the supervisor chooses the step's nodes."""

from __future__ import annotations

from collections.abc import Mapping

from slurm_nvl.job.launch import StepRequest
from slurm_nvl.model.errors import HostlistError, UsageError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.submit import sizes
from slurm_nvl.submit.options import CommandLine

_COUNTS = ("nodes", "ntasks", "ntasks-per-node")
_CHOICES = ("nodelist", "exclude", "relative")
_REFUSED = (
    *("nodefile", "ntasks-per-gpu", "segment", "multi-prog", "bcast", "het-group", "exclusive"),
    *("no-allocate", "no-kill", "async"),
)
_WAY_OUT = "or use plain srun, whose script runs again after a swap"


def step_request(line: CommandLine, srun: str, variables: Mapping[str, str]) -> StepRequest:
    part, *others = line.components
    if others:
        raise UsageError(f"with standbys, nvl-srun takes one command: run each alone, {_WAY_OUT}")
    options = part.options
    for name in filter(options.__contains__, _REFUSED):
        raise UsageError(f"--{name} does not go with nvl-srun here: leave it out, {_WAY_OUT}")
    _check_distribution(options.get("distribution", variables.get("SLURM_DISTRIBUTION", "block")))
    command = part.command[part.command[:1] == ["--"] :]
    if not command:
        raise UsageError("there is no command to run")
    counts = [sizes.number(options.get(name, "")) for name in _COUNTS]
    for name, count in zip(_COUNTS, counts, strict=True):
        if name in options and not count:
            raise UsageError(f"--{name} is {options[name][:40]!r}: give one number above 0")
    relative = options.get("relative")
    if relative is not None and not (relative.isdecimal() and len(relative) < 10):
        raise UsageError(f"--relative is {relative[:40]!r}: give a node's number, from 0")
    nodes, tasks, each = counts
    source = options.get("input", "all")
    export = options.get("export", variables.get("SLURM_EXPORT_ENV", "ALL"))
    return StepRequest(
        srun,
        part.words_without({*_COUNTS, *_CHOICES, "job-name", "distribution"}),
        command,
        options.get("job-name", ""),
        nodes,
        tasks,
        each,
        reads_input=source.lower() == "all" or source.isdigit(),
        nodelist=_nodes(options, "nodelist"),
        exclude=_nodes(options, "exclude"),
        relative=None if relative is None else int(relative),
        exports="ALL" in export.upper().split(","),
        container_name=options.get("container-name", ""),
    )


def _check_distribution(given: str) -> None:
    """Refuse all but Slurm's default. Tasks that are placed one by one go round the sockets."""
    if given.lower() not in ("block", "block:cyclic", "block:*", "*", "*:*"):
        raise UsageError(
            f"nvl-srun cannot place tasks by --distribution={given[:40]}: give it "
            f"--distribution=block, and --cpu-bind if need be, {_WAY_OUT}"
        )


def _nodes(options: Mapping[str, str], name: str) -> tuple[str, ...]:
    try:
        return expand(options.get(name, ""))
    except HostlistError as error:
        raise UsageError(f"--{name}: {error}") from None
