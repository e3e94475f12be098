"""nvl-srun's command line, where the supervisor chooses the step's nodes."""

from __future__ import annotations

from slurm_nvl.job.launch import StepRequest
from slurm_nvl.model.errors import UsageError
from slurm_nvl.submit import sizes
from slurm_nvl.submit.options import CommandLine

_COUNTS = ("nodes", "ntasks", "ntasks-per-node")
_REFUSED = (
    *("nodelist", "nodefile", "exclude", "relative", "distribution", "ntasks-per-gpu", "segment"),
    *("multi-prog", "bcast", "het-group", "exclusive", "no-allocate", "no-kill", "async"),
)
_WAY_OUT = "or add --nvl-off for a plain srun, on any of the job's nodes and with no swaps"


def step_request(line: CommandLine, srun: str) -> StepRequest:
    part, *others = line.components
    if others:
        raise UsageError(f"with standbys, nvl-srun takes one command: run each alone, {_WAY_OUT}")
    for name in _REFUSED:
        if name in part.options and (name, part.options[name]) != ("distribution", "block"):
            raise UsageError(f"--{name} does not go with standbys: leave it out, {_WAY_OUT}")
    command = part.command[part.command[:1] == ["--"] :]
    if not command:
        raise UsageError("there is no command to run")
    counts = [sizes.number(part.options.get(name, "")) for name in _COUNTS]
    for name, count in zip(_COUNTS, counts, strict=True):
        if name in part.options and not count:
            raise UsageError(f"--{name} is {part.options[name][:40]!r}: give one number above 0")
    options = part.words_without({*_COUNTS, "job-name", "distribution"})
    name, source = part.options.get("job-name", ""), part.options.get("input", "all")
    nodes, tasks, each = counts
    reads_input = source.lower() == "all" or source.isdigit()
    return StepRequest(srun, options, command, name, nodes, tasks, each, reads_input)
