"""Keeps a plain srun on the working nodes. cli_filter.lua runs this, and sets what it prints.

With --exclude, srun no longer lets Slurm choose a step's nodes, and takes the first that are left.
Steps that run side by side would then all wait for the same nodes, so the choice is made here.
Every srun of a job with standbys waits for this, so it imports little.
"""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_nvl.job.claims import Claims, locked_claims
from slurm_nvl.job.variables import Seen, seen_by_the_script
from slurm_nvl.model.errors import NvlError, UsageError
from slurm_nvl.model.hostlist import expand


class PlainStep(NamedTuple):
    """What srun was asked for. Each count is 0 if it was not given."""

    pid: int  # srun's
    least_nodes: int
    most_nodes: int
    tasks: int
    nodelist: str
    exclude: str


def place(step: PlainStep, seen: Seen, working: Sequence[str], claims: Claims) -> tuple[str, str]:
    """Return srun's option and its value, and claim the nodes. `working` is as it is now."""
    if step.least_nodes > len(working):
        raise UsageError(
            f"--nodes is {step.least_nodes}, and the job has {len(working)} beside its standbys: "
            "ask for fewer, or use 'nvl-srun --nvl-off' for a step on the standbys too"
        )
    # Those of a heterogeneous step's earlier components.
    own = {node for claim in claims.live if claim.pid == step.pid for node in claim.nodes}
    unwanted = own.union(expand(step.exclude))
    chosen = [node for node in working if node not in unwanted]
    if step.nodelist:
        claims.add(step.pid, expand(step.nodelist))
    else:
        load = Counter(node for claim in claims.live for node in claim.nodes)
        count = min(step.most_nodes or len(chosen), step.tasks or len(chosen))
        chosen = sorted(chosen, key=load.__getitem__)[:count]
        if len(chosen) < len(working):
            claims.add(step.pid, chosen)
        # srun takes the script's list for the job's. So it knows of no standby that has joined,
        # and for a later component it finds more nodes excluded than the job has.
        if own or not set(chosen) <= set(seen.working):
            return "nodelist", ",".join(chosen)
    return "exclude", ",".join(sorted(set(seen.held).difference(chosen)))


def _ask_slurm(variables: Mapping[str, str]) -> tuple[list[str], bool]:
    """Return the working nodes, and whether a killed step still counts as having them."""
    from slurm_nvl.job.own_run import OwnRun
    from slurm_nvl.job.srun import Signals

    run = OwnRun(variables, Signals(), "slurm-nvl")
    working = run.lineup.working
    old = (step for step in run.steps() if step.is_the_jobs and step.nodes & set(run.gone))
    return [working[rank] for rank in run.ranks], any(old)


def main() -> None:
    pid, least, most, tasks = map(int, sys.argv[1:5])
    step, variables = PlainStep(pid, least, most, tasks, *sys.argv[5:7]), dict(os.environ)
    try:
        if seen := seen_by_the_script(variables):
            with locked_claims(variables) as claims:
                has_changed = claims.has_supervised or seen.old_steps  # since the script began
            working, overlap = _ask_slurm(variables) if has_changed else (seen.working, False)
            with locked_claims(variables) as claims:
                print(*place(step, seen, working, claims), "overlap" * overlap)
    except NvlError as error:
        sys.exit(f"slurm-nvl: {error}")


if __name__ == "__main__":
    main()
