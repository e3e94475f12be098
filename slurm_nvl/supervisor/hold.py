"""The TaskEpilog's second part: keep a failed job RUNNING until there is a verdict on its nodes.

If one has failed, the daemon requeues the job from RUNNING, as it would any other, so its
dependents never see it end. If none has, this returns and the job ends as it would have.
"""

from __future__ import annotations

import contextlib
import os
import time

from slurm_nvl.config import load_config
from slurm_nvl.files.places import ASKED, HELD_SUFFIX
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.tags import EXITED_TAG
from slurm_nvl.policy import hold as rules
from slurm_nvl.slurm.own_job import OwnJob
from slurm_nvl.slurm.stepd import StepDaemon
from slurm_nvl.supervisor.cut_off import requeue_if_cut_off
from slurm_nvl.supervisor.handed_over import hand_over
from slurm_nvl.supervisor.verdict import (
    POLL,
    Over,
    VerdictWait,
    drop_owners_settings,
    recent_failures,
)

_GLANCE = 0.05  # seconds between looks at the step daemon, which cost the controller nothing


def hold_own_job(
    script_socket: str, ran_for: float, failed_at: float | None, script_failed: bool
) -> None:
    """`failed_at` is when the script or else its last step failed, if either has."""
    config, job_id = load_config(), os.environ["SLURM_JOB_ID"]
    drop_owners_settings()
    with contextlib.suppress(Over):  # Slurm is ending this run, by a requeue or otherwise
        _Hold(job_id, script_socket, config).run(ran_for, failed_at, script_failed)


class _Hold(VerdictWait):
    def __init__(self, job_id: str, script_socket: str, config: Config) -> None:
        slurm = OwnJob(config.daemon.command_timeout, config.daemon.wake_port)
        super().__init__(slurm, config, EXITED_TAG)
        self._id, self._socket = job_id, script_socket

    def run(self, ran_for: float, failed_at: float | None, script_failed: bool) -> None:
        while not self._look():
            if time.time() > self._began + rules.EXTENSION:
                return
            self._wait_until(time.time() + POLL)
        job = self._jobs[0]
        seconds = self._allowance(job, ran_for) if failed_at else 0
        if seconds and failed_at and not script_failed:
            seconds = self._left_of(seconds, time.time() - failed_at)
        if job.failing:  # its watchdog has said so, and may be too late to take that back
            self._own_comment = job.own_comment
        if not seconds or self._paused():
            self._take_the_tag_back(job)
            return
        # Or the daemon would swap a node for a job that has nothing to run, and on some releases
        # would not requeue a heterogeneous one.
        if job.has_standbys or job.het_leader:
            with contextlib.suppress(SlurmError):
                self._say_that_it_has_exited(job)
        if self._await_verdict(seconds).delivered:
            self._leave_on_each_node(f"{ASKED}/{{run}}{HELD_SUFFIX}")  # for each Epilog
        requeue_if_cut_off(job, self._slurm, self._began)

    def _allowance(self, job: Job, ran_for: float) -> float:
        """A job that a restart of the controller may have cut off is no part of a storm."""
        if seconds := rules.allowance(job, ran_for, recent_failures(), self._config):
            return seconds
        when_calm = rules.allowance(job, ran_for, 0, self._config)
        with contextlib.suppress(SlurmError):
            if when_calm and self._slurm.controller_started() < job.started:
                return 0
        return when_calm

    def _left_of(self, seconds: float, age: float) -> float:
        """Shorten the hold of a script that has gone on for `age` seconds since its step failed.

        A fault that comes after the grace did not kill that step. One that has been reported
        already may have, and a daemon under cron has yet to see it.
        """
        if (left := self._config.recovery.fault_grace - age) > 0:
            return min(seconds, left)
        if age < rules.EXTENSION:
            names = fold(node for job in self._jobs for node in job.nodes)
            with contextlib.suppress(SlurmError):
                if rules.in_trouble(self._slurm.nodes(f"--nodes={names}").values(), self._config):
                    return seconds
        return 0

    def _look(self) -> bool:
        """It is requeued here if the daemon has marked it so."""
        try:
            jobs = self._slurm.components(self._id)
            if not jobs or jobs[0].preempted:
                raise Over
            if not jobs[0].on_nodes:
                if jobs[0].state == "COMPLETING" and jobs[0].marks.leave >= time.time():
                    self._hands_over(jobs[0])
                raise Over
            if jobs[0].batch_host not in ("", os.environ["SLURMD_NODENAME"]):
                raise Over  # this node was cut off, and the job has gone on without it
            self._jobs = jobs
            if jobs[0].marks.run == jobs[0].started and jobs[0].marks.leave >= time.time():
                if not self._hands_over(jobs[0]):
                    self._slurm.requeue(jobs[0])
                raise Over
        except SlurmError:
            return False
        return True

    def _hands_over(self, job: Job) -> bool:
        longest = max(self._config.recovery.checkpoint_wait, self._config.defrag.grace)
        return hand_over(job, self._slurm, self._began - longest)

    def _wait_until(self, moment: float) -> None:
        while time.time() < moment:
            with contextlib.suppress(OSError), StepDaemon(self._socket) as daemon:
                if daemon.is_cancelled():
                    raise Over
            time.sleep(_GLANCE)
