"""Inside a job whose work has died: having its nodes probed, and waiting for what comes of it."""

from __future__ import annotations

import contextlib
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path

from slurm_nvl.files.places import ASKED, CHECKED, CHECKS_FOLDER, CLEAR
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node
from slurm_nvl.model.tags import FAILING_TAG
from slurm_nvl.policy import hold as rules
from slurm_nvl.slurm.own_job import OwnJob
from slurm_nvl.supervisor.request import Request

POLL = 1  # seconds between calls to the controller

_PROMPT = 0.3  # seconds in which nodes that all answer have usually taken a request
_MOST_ASKED_SINGLY = 8  # nodes. For several at once, Slurm's commands fetch every node
_REPORT_TIME = 3  # seconds by which a failed node's report may follow a healthy node's answer


class Over(Exception):
    """There is nothing more to wait for."""


def drop_owners_settings() -> None:
    """Remove the job's own variables for Slurm's commands, which would alter our calls."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBCAST_"))]:
        if name not in ("SLURM_CONF", "SLURM_CONF_SERVER"):
            del os.environ[name]


class VerdictWait(ABC):
    def __init__(self, slurm: OwnJob, config: Config, tag: str) -> None:
        """`tag` is put in the job's Comment, to tell the daemon what has ended."""
        self._slurm, self._config, self._tag = slurm, config, tag
        self._began = time.time()
        self._next_boot = int(self._began)  # a start of the controller from then on is news
        self._jobs: list[Job] = []
        self._unreached: set[str] = set()  # the nodes that the request did not get to
        self._own_comment: str | None = None  # while the job's Comment has our tag
        self._has_said_exited = False

    @abstractmethod
    def _look(self) -> bool:
        """Read the job anew. False on an error. May raise Over."""

    @abstractmethod
    def _wait_until(self, moment: float) -> None:
        """May return early, or raise Over."""

    def _await_verdict(self, seconds: float) -> Request:
        """For so long, and longer if a node is in trouble."""
        job, request = self._jobs[0], Request(self._ask_for_checks)
        end = min(self._began + seconds, rules.latest_end(job))
        last = min(end + rules.EXTENSION, rules.latest_end(job))
        in_a_storm = seconds < self._config.recovery.fault_grace / 2

        def verdict_is_due() -> bool:
            # The answer is looked for first, so that a report which came with it is not missed.
            probing = request.delivered and not in_a_storm and _still_probing(job)
            return probing or self._in_trouble(request) or request.unsettled

        try:
            request.wait(_PROMPT)
            self._say_that_it_is_failing(request)
            while time.time() < end or (time.time() < last and verdict_is_due()):
                left = end - time.time()
                self._wait_until(time.time() + (left if 0 < left < POLL else POLL))
                self._look()
                if not request.delivered:
                    self._say_that_it_is_failing(request)
                    self._ping()
        finally:
            request.withdraw()
            self._take_the_tag_back(job)
        return request

    def _take_the_tag_back(self, job: Job) -> None:
        if self._own_comment is not None:
            with contextlib.suppress(SlurmError):
                self._slurm.update_job(job, comment=self._own_comment)

    def _paused(self) -> bool:
        with contextlib.suppress(SlurmError):
            return self._slurm.reservations().pause is not None
        return False

    def _leave_on_each_node(self, name: str) -> set[str]:
        """Gives the nodes that may lack the file. "{run}" in its name stands for the job's run."""
        paths = {job: f"{CHECKS_FOLDER}/{name.format(run=_run_of(job))}" for job in self._jobs}
        return {n for job, path in paths.items() for n in self._slurm.nodes_refusing(job, path)}

    def _ask_for_checks(self) -> bool:
        self._unreached = self._leave_on_each_node(f"{ASKED}/{{run}}")
        return not self._unreached

    def _doubtful_nodes(self, request: Request) -> list[Node]:
        """Slurm is asked only about the nodes whose watchers do not call them clear."""
        names = {node for job in self._jobs for node in job.nodes}
        if len(names) > 2:
            # A node that kept the request waiting would keep a roll call waiting as long.
            waits = not request.delivered and (self._unreached or request.unsettled)
            roll_call = f"{CLEAR}/{{run}}/{{run}}.roll-call"
            names = self._unreached if waits else self._leave_on_each_node(roll_call)
        listed = sorted(names.difference(self._jobs[0].swaps.left))
        nodes = [self._slurm.node(name) for name in listed[:_MOST_ASKED_SINGLY]]
        if len(listed) > len(nodes) and not rules.in_trouble(nodes, self._config):
            return list(self._slurm.nodes(f"--nodes={fold(listed)}").values())
        return nodes

    def _ping(self) -> None:
        for job in self._jobs:
            with contextlib.suppress(SlurmError):
                self._slurm.ping(job)

    def _in_trouble(self, request: Request) -> bool:
        """Also true while the controller is away, as the daemon cannot act then either."""
        job = self._jobs[0]
        try:
            if (boot := self._slurm.controller_started()) >= self._next_boot:
                self._next_boot = boot + 1
                request.renew()
            nodes = self._doubtful_nodes(request)
            if request.delivered:
                nodes = [rules.as_answering(node) for node in nodes]
            if not self._has_said_exited and rules.must_say_it_has_exited(nodes):
                self._say_that_it_has_exited(job)
        except SlurmError:
            request.renew()
            return True
        return rules.in_trouble(nodes, self._config) or bool(job.swaps.leaving or job.lost_nodes)

    def _say_that_it_has_exited(self, job: Job) -> None:
        """The daemon leaves a silent or retiring node's job alone while it seems to be working."""
        self._own_comment = self._slurm.tag(job, f"{self._tag}{job.started}")
        self._has_said_exited = True

    def _say_that_it_is_failing(self, request: Request) -> None:
        """So the daemon need not wait out the silence of a node whose machine has gone."""
        job, nodes = self._jobs[0], sum(len(each.nodes) for each in self._jobs)
        kept_waiting = request.unsettled and not request.delivered
        # Where every node refuses it, the site has no watchers.
        is_missed = kept_waiting or 0 < len(self._unreached) < nodes
        if is_missed and nodes > 1 and not (self._has_said_exited or job.failing):
            with contextlib.suppress(SlurmError):
                self._own_comment = self._slurm.tag(job, f"{FAILING_TAG}{job.started}")


def _run_of(job: Job) -> str:
    return f"{job.id}.{job.started}"


def _still_probing(job: Job) -> bool:
    """Whether this node's watcher has taken the request, and has not answered it until just now.

    Only this node's answer can be seen. What has made it late has probably held up the others too.
    """
    run = _run_of(job)
    try:
        return time.time() < Path(CHECKS_FOLDER, CHECKED, run).stat().st_mtime + _REPORT_TIME
    except OSError:
        asked = Path(CHECKS_FOLDER, ASKED)  # which a job's container may hide
        return os.path.isdir(asked) and not os.path.lexists(asked / run)


def recent_failures() -> int:
    with contextlib.suppress(OSError):
        answers = Path(CHECKS_FOLDER, CHECKED).glob("[0-9]*[0-9]")
        return sum(time.time() - path.stat().st_mtime < 60 for path in answers)
    return 0
