"""Released functions whose signatures the package no longer has, in terms of today's code.

`_moved.py` serves each under its old path.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from slurm_nvl.model.actions import Plan
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.history import History
from slurm_nvl.model.reports import Fault
from slurm_nvl.model.rules import may_be_shared
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node, Snapshot
from slurm_nvl.policy.defrag.incidents import find_moves
from slurm_nvl.policy.drains import guardrails
from slurm_nvl.policy.incidents import fences_of, plan_incidents
from slurm_nvl.policy.recovery.incidents import find_recoveries
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.slurm import output
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.scontrol import as_backend


def plan_recoveries(
    snapshot: Snapshot, config: Config, failed: set[str], plan: Plan
) -> list[Fence]:
    incidents = find_recoveries(snapshot, config, failed, History())
    plan_incidents(incidents, snapshot, config, History(), plan)
    return fences_of(incidents)


def plan_moves(
    snapshot: Snapshot, config: Config, failed: set[str], recoveries: Collection[Fence], plan: Plan
) -> list[Fence]:
    incidents = find_moves(snapshot, config, failed, recoveries)
    plan_incidents(incidents, snapshot, config, History(), plan)
    return fences_of(incidents)


def obstacle(job: Job, config: Config, uncounted: int = 0) -> str | None:
    marks = replace(job.marks, early=job.marks.restarts - uncounted)
    reason = restart_obstacle(replace(job, marks=marks), config)
    return str(reason) if reason else None


def held_on_purpose(job: Job) -> bool:
    return job.held_on_purpose


class Guardrails(guardrails.Guardrails):
    def admit(self, rack: str, nodes: list[Node], new: Mapping[Node, str]) -> set[Node]:  # type: ignore[override]
        faults = {node: Fault(cause, may_be_shared(cause)) for node, cause in new.items()}
        return super().admit(rack, nodes, faults)


def pause(why: str, slurm: Backend) -> None:
    as_backend(slurm).pause(why)


def resume(slurm: Backend) -> None:
    as_backend(slurm).unpause()


def rows(text: str, fields: tuple[str, ...], delimiter: str) -> list[output.Row]:
    *cells, rest = text.split(delimiter)
    if rest.strip() or len(cells) % len(fields):
        raise ValueError(f"{len(cells)} values for {len(fields)} columns")
    starts = range(0, len(cells), len(fields))
    return [output.row_of(cells[at : at + len(fields)], fields) for at in starts]


def nodes(found: Iterable[output.Row]) -> dict[str, Node]:
    return output.by_name(map(output.node, found))


def jobs(found: Iterable[output.Row]) -> dict[str, Job]:
    return output.by_id(map(output.job, found))
