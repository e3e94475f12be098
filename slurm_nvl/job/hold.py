"""The TaskEpilog's second part: keep a failed job RUNNING until there is a verdict on its nodes.

If one has failed, the daemon requeues the job from RUNNING, as it would any other, so its
dependents never see it end. If none has, this returns and the job ends as it would have.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator

from slurm_nvl.config import load_config
from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.job import cut_off
from slurm_nvl.job.handed_over import hand_over
from slurm_nvl.job.probe_request import Broadcast
from slurm_nvl.job.verdict import POLL, Over, Send, VerdictWait, drop_owners_settings
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.policy.job_end import EXTENSION, Exit, JobEnd, Move, Stage, decide
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.slurm.own_job import OwnJob
from slurm_nvl.slurm.stepd import StepDaemon

_GLANCE = 0.05  # seconds between looks at the step daemon, which cost the controller nothing


def hold_own_job(script_socket: str, ran_for: float, went_on_for: float | None) -> None:
    """Hold this job. `went_on_for` is seconds from its failure to its script's end, or None."""
    ended = Exit.NO_ERROR if went_on_for is None else Exit.FAILED
    end = JobEnd(Stage.RUNNING, ended, ran_for, went_on_for=went_on_for or 0)
    config, job_id, node = load_config(), os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
    drop_owners_settings()
    slurm = OwnJob(config.daemon.command_timeout, config.daemon.wake_port)
    end = end._replace(recent_failures=ChecksFolder().recent_failures())
    with contextlib.closing(Hold(job_id, node, slurm, config).pauses(end)) as pauses:
        for seconds in pauses:
            if _is_cancelled_within(seconds, script_socket):
                return


def _is_cancelled_within(seconds: float, script_socket: str) -> bool:
    """Sleep, but return True as soon as Slurm ends this run, by a requeue or otherwise."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), StepDaemon(script_socket) as daemon:
            if daemon.is_cancelled():
                return True
        time.sleep(_GLANCE)
    return False


class Hold:
    def __init__(
        self,
        job_id: str,
        node: str,
        slurm: OwnJob,
        config: Config,
        send: Send = Broadcast,
        clock: Clock = time,
    ) -> None:
        """`node` is the one that the script has run on."""
        self._id, self._node = job_id, node
        self._slurm, self._config, self._clock = slurm, config, clock
        self._wait = VerdictWait(Died.SCRIPT, slurm, config, send, clock)

    def pauses(self, end: JobEnd) -> Generator[float, None, None]:
        """Yield the seconds of each pause. `end` has the facts that the node knows."""
        with contextlib.suppress(Over):
            while not (jobs := self._look()):
                if self._clock.time() > self._wait.began + EXTENSION:
                    return
                yield POLL
            end = self._with_slurms_facts(end, jobs[0])
            if (yield from self._wait.pauses(end, jobs, self._look)) is Move.REQUEUE:
                cut_off.requeue(jobs[0], self._slurm)

    def _with_slurms_facts(self, end: JobEnd, job: Job) -> JobEnd:
        restartable = not (self._config.daemon.observe_only or restart_obstacle(job, self._config))
        return end._replace(
            restartable=restartable,
            restarted=job.troubled,
            in_an_array=bool(job.array),
            srun_cut_off=None,
        )

    def _look(self) -> list[Job]:
        """Return the job's components, or none on an error. Raise Over if this run has ended."""
        try:
            jobs = self._slurm.components(self._id)
            if not jobs or jobs[0].preempted:
                raise Over
            job = jobs[0]
            was_signalled = job.marks.leave >= self._clock.time()
            if not job.on_nodes:
                if job.state == "COMPLETING" and was_signalled:
                    self._hands_over(job)
                raise Over
            if job.batch_host not in ("", self._node):
                raise Over  # this node was cut off, and the job has gone on without it
            if was_signalled and job.marks.run == job.started:
                self._end_a_checkpoint(job)
                raise Over
        except SlurmError:
            return []
        return jobs

    def _end_a_checkpoint(self, job: Job) -> None:
        end = JobEnd(Stage.RUNNING, Exit.CHECKPOINTED, 0, restartable=not self._hands_over(job))
        if decide(end, self._config.recovery.fault_grace).move is Move.REQUEUE:
            self._slurm.requeue(job)

    def _hands_over(self, job: Job) -> bool:
        longest = max(self._config.recovery.checkpoint_wait, self._config.defrag.grace)
        return hand_over(job, self._slurm, self._wait.began - longest)
