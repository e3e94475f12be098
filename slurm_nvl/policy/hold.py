"""How long a job whose script has failed stays RUNNING, to wait for a verdict on its nodes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from slurm_nvl.model.reports import SLOW_PROBES, asks_for_a_drain, report_in
from slurm_nvl.model.rules import RETIRING, SUSPECT
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node
from slurm_nvl.policy.restart import restart_obstacle

# Seconds for which a hold goes on once a node is in trouble. A daemon under cron needs a minute.
EXTENSION = 75

_STORM = 3  # failed jobs on one node within a minute
_LEAST = 1  # seconds: a shorter hold is not worth its calls
_BEFORE_TIME_LIMIT = 3  # seconds, so that a hold turns no job into a TIMEOUT


def allowance(job: Job, ran_for: float, recent_failures: int, config: Config) -> float:
    """In seconds. `recent_failures` are those of the last minute on the script's node.

    A job waits no longer than it ran, so no storm of failures takes more than twice its own time.
    Outside a storm even the shortest gets half of the grace, and a restarted job gets all of it.
    """
    if config.daemon.observe_only or job.preempted or restart_obstacle(job, config):
        return 0
    grace = config.recovery.fault_grace
    if job.troubled:
        return grace
    calm = recent_failures < (1 if job.array else _STORM)
    seconds = min(grace, max(ran_for, grace / 2 if calm else 0))
    return seconds if seconds >= min(_LEAST, grace / 2) else 0


def latest_end(job: Job) -> float:
    return job.due - _BEFORE_TIME_LIMIT


def as_answering(node: Node) -> Node:
    """Return a node whose slurmd has just answered the job, without Slurm's flag that it does not.

    That flag outlasts a cut until the controller's next ping, which can be 100 s away.
    """
    return replace(node, states=node.states - {"not_responding"})


def must_say_it_has_exited(nodes: Iterable[Node]) -> bool:
    """The daemon blames a silent or retiring node only for a job that it knows to have died."""
    return any(node.silent or node.retiring or report_in(node.comment, RETIRING) for node in nodes)


def in_trouble(nodes: Iterable[Node], config: Config) -> bool:
    """Whether the daemon has, or may soon have, cause to restart a job on these nodes."""
    return any(
        node.failed
        or node.silent
        or node.retiring
        or asks_for_a_drain(node.comment)
        or report_in(node.comment, SUSPECT) == SLOW_PROBES
        or (not node.in_service and node.reason.startswith(config.health.fault_reasons))
        for node in nodes
    )
