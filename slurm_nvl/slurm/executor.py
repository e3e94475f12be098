"""Carries actions out. Those that could do harm read Slurm again just before they write."""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
from dataclasses import replace

from slurm_nvl.files.programs import run_in_background
from slurm_nvl.model import actions
from slurm_nvl.model.errors import JobEnded, JobStarted, Outdated
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.reports import report_in, with_report, without_report
from slurm_nvl.model.rules import RETIRING, SUSPECT
from slurm_nvl.model.snapshot import RETIRING_PREFIX, TRIPPED, Job, Node
from slurm_nvl.slurm.backend import Backend

_REPAIR_LIMIT = 600  # seconds
_log = logging.getLogger(__name__)


def execute(action: actions.Action, slurm: Backend) -> None:
    """Carry out one action. Raise Outdated if the cluster has changed so that it is wrong."""
    match action:
        case actions.Drain(node, reason):
            comment = _reread(node, slurm).comment
            if report_in(node.comment) and not report_in(comment):
                raise Outdated("it no longer reports a fault")
            if reason.startswith(RETIRING_PREFIX) and not report_in(comment, RETIRING):
                raise Outdated("its verdict has changed")
            slurm.drain_node(node.name, reason, without_report(comment))
        case actions.Resume(node):
            if _reread(node, slurm).comment != node.comment:
                raise Outdated("its verdict has changed")
            slurm.resume_node(node.name, without_report(node.comment))
        case actions.Repair(node, command):
            _reread(node, slurm)
            words = [word.replace("{node}", node.name) for word in shlex.split(command)]
            run_in_background({f"the repair of {node.name}": words}, _REPAIR_LIMIT)
        case actions.StartTest(node, nodes, command, options):
            words = [word.replace("{node}", node.name) for word in shlex.split(command)]
            slurm.submit_test(nodes, words, options)
        case actions.DropTest(job):
            with contextlib.suppress(JobEnded):
                slurm.cancel(job)
        case actions.Trip(why):
            slurm.pause(f"{TRIPPED}: {why}")
        case actions.CloseRack(closure):
            slurm.create_closure(closure)
        case actions.OpenRack(closure):
            current_closure = slurm.reservations().closed.get(closure.rack)
            if current_closure != closure:
                raise Outdated("an administrator has closed or opened it")
            slurm.delete_closure(closure)
        case actions.SetDown(node):
            if not _reread(node, slurm).completing:
                raise Outdated("the node has finished by itself")
            slurm.set_node_down(node.name, node.reason)
        case actions.ClearReport(node):
            slurm.set_node_comment(node.name, without_report(_reread(node, slurm).comment))
        case actions.Accuse(node, text):
            if _reread(node, slurm).comment != node.comment:
                raise Outdated("it has a verdict of its own")
            slurm.set_node_comment(node.name, with_report(node.comment, text, SUSPECT))
        case actions.SetFence(fence, new):
            if new:
                slurm.create_fence(fence)
            else:
                slurm.update_fence(fence)
        case actions.DropFence(fence, job):
            # If the job has just failed again, its hook counts on this fence.
            if job and (current := slurm.job(job.id)) and current.state != job.state:
                raise Outdated(f"the job is now {current.state}")
            slurm.delete_fence(fence)
        case actions.SetGuard(guard, new):
            if new:
                slurm.create_guard(guard)
            else:
                slurm.update_guard(guard)
        case actions.DropGuard():
            slurm.delete_guard()
        case actions.Postpone(job, until):
            with contextlib.suppress(JobEnded, JobStarted):
                slurm.update_job(job, start_at=until)
        case actions.SetLeastTime(job, minutes):
            with contextlib.suppress(JobEnded):
                slurm.update_job(job, least_minutes=minutes)
        case actions.RestorePriority(job, priority, drift):
            with contextlib.suppress(JobEnded):
                _restore_priority(job, priority, drift, slurm)
        case actions.RestoreComment(job):
            current = slurm.job(job.id)
            if current and (current.failing or current.request not in (None, job.request)):
                raise Outdated("the job has since said something else there")
            with contextlib.suppress(JobEnded):
                slurm.update_job(job, comment=job.own_comment)
        case actions.SetSpares(nodes, new, reservation):
            if not nodes:
                slurm.delete_spares(reservation)
            elif new:
                slurm.create_spares(nodes, reservation)
            else:
                slurm.update_spares(nodes, reservation)
        case actions.SetWeight(nodes, weight):
            slurm.set_weight(nodes, weight)
        case actions.Requeue(job):
            slurm.requeue(job)
        case actions.Release(job):
            if (current := slurm.job(job.id)) and current.reason != job.reason:
                raise Outdated(f"the job's reason is now {current.reason}")
            slurm.release(job)
        case actions.Assign():
            _assign(action, slurm)
        case actions.Tell(job, message):
            with contextlib.suppress(JobEnded):
                slurm.update_job(job, marks=replace(job.marks, note=message))
            if job.state == "RUNNING":
                slurm.notify(job, f"slurm-nvl: {message}")
        case actions.Warn():
            _warn(action, slurm)
        case actions.Mark(job, marks):
            _same_run(job, slurm)
            slurm.update_job(job, marks=marks)
        case actions.EndSteps(job, steps):
            if steps:  # the next run numbers its steps anew
                _same_run(job, slurm)
            slurm.end_steps(job, steps)
        case actions.GiveBack(job, nodes):
            slurm.shrink(_same_run(job, slurm), nodes)
        case actions.Cancel(job):
            slurm.cancel(_same_run(job, slurm))
        case _:
            actions.unknown_action(action)


def log_step(action: actions.Action) -> None:
    """Log an action, with the fields that a JSON log can be searched by."""
    subject, incident = actions.subject_of(action), action.incident
    fields = {
        "action": type(action).__name__,
        "job": subject.job,
        "node": fold(subject.nodes),
        "code": action.code.value,
        "incident": incident.id if incident else "",
    }
    _log.info("%s", action, extra={"event": {key: text for key, text in fields.items() if text}})


def _assign(action: actions.Assign, slurm: Backend) -> None:
    job = action.job
    try:
        slurm.update_job(
            job,
            marks=action.marks,
            reservation=None if action.reservation == job.reservation else action.reservation,
            start_at=action.start_at,
            priority=action.priority,
            minutes=action.minutes,
        )
    except JobStarted as error:
        raise Outdated("the job has started") from error


def _restore_priority(job: Job, priority: int, drift: float, slurm: Backend) -> None:
    """Have Slurm work the job's priority out again, as it keeps any that was set for ever.

    A release does that, even of a job that is not held. If the result is not what the job had, that
    came from an administrator or from --nice, which Slurm has dropped, and so is set again.
    """
    current = slurm.job(job.id)
    if not (current and current.priority):
        return  # whoever has held it will release it
    slurm.release(job)
    current = slurm.job(job.id)
    if current and not math.isclose(current.priority, priority, rel_tol=drift):
        slurm.update_job(job, priority=priority)


def _warn(action: actions.Warn, slurm: Backend) -> None:
    # The script first: if the tasks die of the signal, it would end without its own.
    for script in {"both": (True, False), "script": (True,), "tasks": (False,)}[action.to]:
        with contextlib.suppress(JobEnded):
            slurm.signal(action.job.handle, action.signal, script)


def _same_run(job: Job, slurm: Backend) -> Job:
    current = slurm.job(job.id)
    if not (current and current.state == "RUNNING" and current.started == job.started):
        raise Outdated("that run of the job is over")
    return current


def _reread(node: Node, slurm: Backend) -> Node:
    current = slurm.node(node.name)
    if current.reason != node.reason:
        raise Outdated(f"its reason is now {current.reason!r}")
    return current
