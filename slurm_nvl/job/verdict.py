"""Inside a job whose work has died: gathering the facts of its end, until it is let go.

policy/job_end.py decides. This makes its moves, and never sleeps: it yields each pause to its
caller, which knows what else may end the wait.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from slurm_nvl.job import cut_off
from slurm_nvl.job.probe_request import Broadcast, Delivery
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import Denied, SlurmError
from slurm_nvl.model.protocol import Death, Died
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node
from slurm_nvl.policy.job_end import Exit, JobEnd, Move, Probe, Stage, Verdict, decide
from slurm_nvl.policy.node_trouble import as_answering, in_trouble, is_blamed_only_for_a_death
from slurm_nvl.slurm.own_job import OwnJob

POLL = 1  # seconds between calls to the controller

# For several nodes at once, Slurm's commands fetch every node of the cluster. That is worth it only
# for a job so large that a cluster has few of them.
_MOST_ASKED_SINGLY = 64
_ASKED_AT_ONCE = 8

Send = Callable[[OwnJob, Sequence[Job]], Delivery]


class Over(Exception):
    """There is nothing more to wait for."""


def drop_owners_settings() -> None:
    """Remove the job's own variables for Slurm's commands, which would alter our calls."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBCAST_"))]:
        if name not in ("SLURM_CONF", "SLURM_CONF_SERVER"):
            del os.environ[name]


class VerdictWait:
    def __init__(
        self, died: Died, slurm: OwnJob, config: Config, send: Send = Broadcast, clock: Clock = time
    ) -> None:
        """Make this as soon as the script or the step has died, as the wait counts from here."""
        self._died, self._slurm, self._config = died, slurm, config
        self._send, self._clock = send, clock
        self.began = clock.time()
        self._next_boot = int(self.began)  # a start of the controller from then on is news
        self._jobs: Sequence[Job] = ()
        self._request: Delivery | None = None
        self._troubled: list[str] = []  # the nodes that were in trouble at the last look
        self._own_comment: str | None = None  # while the job's Comment has our tag
        self._has_said_so = False

    def for_a_step(
        self, job: Job, ran_for: float, look: Callable[[], Sequence[Job]]
    ) -> Generator[float, None, Move]:
        """Yield the pauses for the runner or nvl-srun, which need no requeue to start again."""
        restartable = not (self._config.daemon.observe_only or job.preempted)
        return self.pauses(JobEnd(Stage.RUNNING, Exit.FAILED, ran_for, restartable), [job], look)

    def pauses(
        self, end: JobEnd, jobs: Sequence[Job], look: Callable[[], Sequence[Job]]
    ) -> Generator[float, None, Move]:
        """Yield the seconds of each pause, and return the last move: LET_GO or REQUEUE.

        `jobs` are the job's components. `look` reads them anew, and may raise Over.
        """
        self._jobs, grace = jobs, self._config.recovery.fault_grace
        if self._died is Died.SCRIPT and jobs[0].failing:
            # Its watchdog has tagged it, and may be too late to take the tag back.
            self._own_comment = jobs[0].own_comment
        try:
            while True:
                end = self._up_to_date(end)
                move, seconds = decide(end, grace)
                if move is Move.PROBE and self._is_paused():
                    end = end._replace(restartable=False)
                elif move is Move.PROBE:
                    self._ask_for_probes()
                    end = end._replace(verdict=Verdict.UNKNOWN)
                elif move is Move.ASK_SLURM:
                    end = end._replace(verdict=self._verdict())
                elif move is Move.READ_ERRORS:
                    was_cut_off = cut_off.was_cut_off(jobs[0], self._slurm, self.began)
                    end = end._replace(srun_cut_off=was_cut_off and not self._is_paused())
                elif move is Move.WAIT:
                    yield min(seconds, POLL)
                    self._jobs = look() or self._jobs
                    self._chase_silent_nodes()
                    end = end._replace(verdict=Verdict.UNKNOWN)
                else:
                    return move
        finally:
            if self._request:
                self._request.withdraw()
            if self._own_comment is not None:
                with contextlib.suppress(SlurmError):
                    self._slurm.update_job(jobs[0], comment=self._own_comment)

    def _up_to_date(self, end: JobEnd) -> JobEnd:
        """Add the facts that cost no call.

        The watcher's answer is looked for before Slurm is asked, so no report that came with it
        is missed.
        """
        now, request = self._clock.time(), self._request
        if request and end.verdict is Verdict.UNKNOWN:
            probing = request.delivered and request.still_probing
            end = end._replace(probe=Probe.UNDER_WAY if probing else Probe.OVER)
        return end._replace(waited=now - self.began, time_left=self._jobs[0].due - now)

    def _is_paused(self) -> bool:
        with contextlib.suppress(SlurmError):
            return self._slurm.reservations().pause is not None
        return False

    def _ask_for_probes(self) -> None:
        # Without the tag, the daemon would swap a node for a job that has nothing to run, and on
        # some releases would not requeue a heterogeneous one.
        if self._died is Died.SCRIPT and (self._jobs[0].has_standbys or self._jobs[0].het_leader):
            with contextlib.suppress(SlurmError):
                self._say_what_has_died()
        self._request = self._send(self._slurm, self._jobs)
        self._say_that_it_is_failing(self._request)

    def _chase_silent_nodes(self) -> None:
        """Have the daemon and the controller notice a node that does not take the request."""
        if self._request and not self._request.delivered:
            self._say_that_it_is_failing(self._request)
            for job in self._jobs:
                with contextlib.suppress(SlurmError):
                    self._slurm.ping(job)

    def _verdict(self) -> Verdict:
        """Ask Slurm. A controller that is away is trouble too, as the daemon cannot act then."""
        job, request = self._jobs[0], self._request
        try:
            if request and (boot := self._slurm.controller_started()) >= self._next_boot:
                self._next_boot = boot + 1
                request.renew()
            troubled = self._nodes_in_trouble()
            # With its step gone, only the tag shows the daemon that the job waits for a swap.
            waits = self._died is Died.STEP and troubled
            needs_the_tag = waits or any(map(is_blamed_only_for_a_death, troubled))
            if request and needs_the_tag and not self._has_said_so:
                self._say_what_has_died()
        except SlurmError:
            if request:
                request.renew()
            return Verdict.IN_TROUBLE
        unsettled = job.swaps.leaving or job.lost_nodes or (request and request.unsettled)
        return Verdict.IN_TROUBLE if troubled or unsettled else Verdict.SOUND

    def _nodes_in_trouble(self) -> list[Node]:
        """Return the nodes in trouble. All are asked about only if those in doubt are sound."""
        request = self._request
        on_its_way = request and request.unsettled and not request.delivered
        unreached = request.unreached if request and on_its_way else ()
        found = self._in_trouble_among({*self._troubled, *unreached})
        if not (found or on_its_way):
            found = self._in_trouble_among({node for job in self._jobs for node in job.nodes})
        self._troubled = [node.name for node in found]
        return found

    def _in_trouble_among(self, names: Collection[str]) -> list[Node]:
        names = set(names).difference(self._jobs[0].swaps.left)
        try:
            if len(names) > _MOST_ASKED_SINGLY:
                nodes = [node for node in self._slurm.nodes().values() if node.name in names]
            else:
                with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
                    nodes = list(pool.map(self._slurm.node, names))
        except Denied:  # by PrivateData=nodes, which is no reason to keep every failed job waiting
            return []
        if self._request and self._request.delivered:
            nodes = list(map(as_answering, nodes))
        return [node for node in nodes if in_trouble(node, self._config)]

    def _say_what_has_died(self) -> None:
        """Tag the job as dead, or the daemon would leave it alone on a silent or retiring node."""
        job = self._jobs[0]
        self._own_comment = self._slurm.tag(job, Death(job.started, self._died))
        self._has_said_so = True

    def _say_that_it_is_failing(self, request: Delivery) -> None:
        """Tag the job if a node missed the request, so the daemon need not wait out its silence."""
        job, nodes = self._jobs[0], sum(len(each.nodes) for each in self._jobs)
        kept_waiting = request.unsettled and not request.delivered
        # Where every node refuses it, the site has no watchers.
        is_missed = kept_waiting or 0 < len(request.unreached) < nodes
        if is_missed and nodes > 1 and not (self._has_said_so or job.failing):
            with contextlib.suppress(SlurmError):
                self._own_comment = self._slurm.tag(job, Death(job.started, Died.WORK))
