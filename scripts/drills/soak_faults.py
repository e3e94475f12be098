"""The soak's faults and cuts, and the technician who repairs the nodes."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from typing import TypeVar

from drills import job_logs
from drills.outages import CUT_RACK, CUTS, Outage, make_cut, plan_cut
from drills.soak_audit import lost_in_a_crash
from drills.soak_jobs import Users
from harness.cluster import Cluster, JobView, wait
from slurm_nvl.model.marks import Marks
from slurm_nvl.slurm import output

# A cut of 40 s and a round of pings that it stalls stay well within this. Slurm's default would
# only lengthen the wait for the dead nodes that are left to Slurm.
SLURMD_TIMEOUT = 120
KILL_FAILED = "Kill task failed"  # Slurm's reason for a drain, and so a kind of outage
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL", "TIMEOUT")

_SHORT_CUT, _LONG_CUT = (2, 12), (32, 40)  # seconds, on either side of recovery.silence
_RETURN = 30  # seconds in which a node that was only cut off must be back, whatever else is down
_REBOOT = 5  # seconds for which a crashed node stays drained, which is just over one glance
_UNNOTICED = 30  # seconds after which an idle node's crash is repaired, though nobody has seen it
_PATIENCE = 2 * SLURMD_TIMEOUT + 60

_LAUNCH_HOLD, _SECOND_RUN = "launch failed requeued held", "Duplicate jobid"
_UNKILLABLE = 150  # seconds from a cut's end in which Slurm may give that reason, and we see it
_SETTLING = 8  # seconds in which the daemon checks its drains against a controller that has started

_Card = TypeVar("_Card")


def deck(cards: Sequence[_Card], chance: random.Random) -> Iterator[_Card]:
    """Deal all the cards before any comes again, so that even a short soak has every kind."""
    while True:
        yield from chance.sample(cards, len(cards))


class _Fault(Enum):
    """The values are the names in the summary."""

    XID = "xid"
    XID_AND_JOB_DIES = "job dies too"
    SET_DOWN = "set down"
    CRASH = "crash"
    GPU_VANISHES = "GPU vanishes"
    XID_ON_ANY_NODE = "any node"


class Faults:
    def __init__(
        self, lab: Cluster, chance: random.Random, users: Users, counts: Counter[str]
    ) -> None:
        self._lab, self._random, self._users, self._counts = lab, chance, users, counts
        self.broken: dict[str, Outage] = {}
        self.outages: list[Outage] = []
        self.cuts: list[Outage] = []
        self.problems: set[str] = set()
        self.controller_started = 0.0
        self._cut_deck = deck([(kind, long) for kind in CUTS for long in (False, True)], chance)
        self._cutter = ThreadPoolExecutor(8)
        self._cutting: list[Future[None]] = []
        self._out_since: dict[str, float] = {}
        self._awaited_since: dict[str, float] = {}

    def cut_off(self, within: float = 0) -> set[str]:
        """Return the nodes that are under a cut, or were so few seconds ago."""
        now = time.time()
        return {node for cut in self.cuts if cut.end + within > now for node in cut.nodes}

    def cut(self, view: JobView) -> None:
        """Cut off a node of this job, or its rack. The cut ends by itself."""
        nodes = sorted(view.nodes - self.cut_off(_RETURN) - set(self.broken))
        if not nodes:
            return
        kind, long = next(self._cut_deck)
        if kind == CUT_RACK:
            self.await_cuts()  # or its end would be theirs too
        self.cuts.append(cut := plan_cut(self._lab, kind, self._random.choice(nodes)))
        seconds = self._random.uniform(*(_LONG_CUT if long else _SHORT_CUT))
        self._cutting.append(self._cutter.submit(make_cut, self._lab, cut, seconds))
        self._counts.update(["cuts", f"({'long' if long else 'short'} {kind})"])

    def await_cuts(self) -> None:
        while self._cutting:
            self._cutting.pop().result()

    def break_node(self, job: str, view: JobView, may_set_down: bool) -> None:
        (kind,) = self._random.choices(list(_Fault), [40, 22, 13 * may_set_down, 6, 10, 12])
        lab = self._lab
        nodes = lab.lab.spec.nodes if kind is _Fault.XID_ON_ANY_NODE else sorted(view.nodes)
        node, now = self._random.choice(nodes), lab.job(job)
        # A job is made to die only where its signal reaches every task, and the fault can be told.
        at_work = now.state == "RUNNING" and node in now.nodes and not now.nodes & self.cut_off(5)
        # A vanished GPU is found only through its job's death, so that job must be at work there.
        if kind is _Fault.GPU_VANISHES:
            at_work = at_work and now.nodes.isdisjoint(self.broken)
        # No step dies of a fault on a standby.
        if kind is _Fault.GPU_VANISHES or Marks.parse(now.comment).standby:
            at_work = at_work and node in job_logs.working(lab, job)
        spared = node in self.broken or node in self.cut_off(_RETURN)
        if spared or (kind is _Fault.GPU_VANISHES and not at_work):
            return
        self.broken[node] = self._outage({node}, kind.value)
        if kind is _Fault.SET_DOWN:
            lab.admin("update", f"NodeName={node}", "State=DOWN", "Reason=soak")
        elif kind is _Fault.GPU_VANISHES:
            lab.lab.fail(node, "gpu")
            lab.attempt("scancel", "--ctld", "--signal=USR1", job, root=True)
        else:
            if kind is _Fault.XID_AND_JOB_DIES and at_work:
                lab.attempt("scancel", "--ctld", "--signal=USR1", job, root=True)
                time.sleep(self._random.choice([0, 0, 1, 2]))
            lab.lab.fail(node, "crash" if kind is _Fault.CRASH else "xid")
        self.broken[node].in_place = time.time()

    def _outage(self, nodes: set[str], kind: str) -> Outage:
        self._counts.update(["faults", f"({kind})"])
        self.outages.append(Outage(nodes, time.time(), kind=kind))
        return self.outages[-1]

    def break_rack(self) -> None:
        lab = self._lab
        self.await_cuts()
        self.repair_until(0)
        rack = self._random.choice(lab.lab.spec.inventory.racks)
        outage, closure = self._outage(set(rack.nodes), "rack"), f"nvl-closed-{rack.name}"
        lab.lab.fail(rack.name, "switch")
        outage.in_place = time.time()

        def emptied() -> bool:
            views = (view for view in lab.jobs().values() if view.state not in ENDED)
            left = all(view.nodes.isdisjoint(rack.nodes) for view in views)
            return left and closure in lab.reservations()

        wait(f"rack {rack.name} to be closed, and its jobs to leave", emptied, limit=150)
        lab.lab.repair(rack.name)
        wait(f"rack {rack.name} to open", lambda: closure not in lab.reservations())
        outage.end = time.time()

    def repair_until(self, left: int, at_once: bool = False) -> None:
        """Repair the oldest faults that are ready, and wait for the rest unless `at_once`."""
        while len(self.broken) > left:
            states, jobs = self._lab.node_states(), self._lab.jobs()
            for node in list(self.broken):
                if len(self.broken) > left and self._is_ready(node, states[node], jobs):
                    self._lab.lab.repair(node)
                    self.broken.pop(node).end = time.time()
                    self._out_since.pop(node, None)
                    self._awaited_since.pop(node, None)
            if at_once:
                return
            time.sleep(0.5 * (len(self.broken) > left))

    def _is_ready(self, node: str, states: set[str], jobs: dict[str, JobView]) -> bool:
        """A technician takes a node once it is out of service and its jobs are dealt with."""
        outage, now = self.broken[node], time.time()
        crashed = outage.kind == _Fault.CRASH.value
        # A controller that has just started gives a silent node no state that shows its job.
        has_a_job = any(node in view.nodes for view in jobs.values() if view.state == "RUNNING")
        busy = has_a_job or bool(states & {"allocated", "mixed", "completing"})
        # A node that is resumed so soon seems to have lost its drain, and is drained once more.
        if node in self.cut_off() or now < self.controller_started + _SETTLING:
            return False
        if states & {"drain", "down"} and not busy:
            return not crashed or now > self._out_since.setdefault(node, now) + _REBOOT
        if crashed and not busy and now > outage.start + _UNNOTICED:
            outage.harmless = True
            return True
        for job, view in jobs.items():  # a node can stay in its job after a swap, so that must end
            stays = (
                node in view.nodes and view.state == "RUNNING" and not view.nodes & self.cut_off()
            )
            if stays and node in Marks.parse(view.comment).swaps.left:
                self._users.finish(job)
        # A controller that starts begins its time-out for a silent node anew.
        awaited = max(self._awaited_since.setdefault(node, now), self.controller_started)
        if now > awaited + _PATIENCE:
            self.problems.add(f"{node} was not taken out of service: {states}, for {outage}")
            return True
        return False

    def undo_slurms_own_holds(self, crashes: Sequence[float]) -> None:
        """Release each job that Slurm holds for its own crash, and resume its nodes.

        A controller that has forgotten a launch makes it again. If the node still has the first,
        Slurm drains the node and holds the job. We undo that only after a requeue of our own.
        """
        for job, view in self._lab.jobs().items():
            marks = Marks.parse(view.comment)
            if view.reason != _LAUNCH_HOLD or marks.restarts or marks.borrow:
                continue
            for run in job_logs.read(self._lab, job)[-1:]:
                if lost_in_a_crash(run.began, crashes):
                    for node in (n for n in run.nodes if self._lab.reason(n) == _SECOND_RUN):
                        self._lab.admin("update", f"NodeName={node}", "State=RESUME")
                    self._lab.admin("release", job)
                    self._counts["jobs that Slurm held for its own crash"] += 1

    def resume_after_slurms_own_drains(self) -> None:
        """Resume each node that Slurm has drained because a cut kept a step from ending.

        A step daemon that cannot reach the controller sleeps for a minute. If Slurm has told it
        to end, it then takes its tasks for unkillable.
        """
        for node in self._lab.drained() & self.cut_off(_UNKILLABLE) - self.cut_off():
            if node not in self.broken and self._lab.reason(node) == KILL_FAILED:
                since = time.time() - _UNKILLABLE
                self._lab.admin("update", f"NodeName={node}", "State=RESUME")
                self.outages.append(Outage({node}, since, time.time(), KILL_FAILED, harmless=True))
                self._counts["nodes that Slurm drained for a step that a cut held up"] += 1

    def check_drains(self, settled: bool = False) -> None:
        """Only a broken node may be out, or one that was cut off by itself and is on its way back.

        One that has lost only the controller is out if its job has ended meanwhile: the audit of
        restarts sees to that. Slurm's own drains may last until all has `settled`.
        """
        now = time.time()
        alone = (cut for cut in self.cuts if cut.kind != CUT_RACK and cut.end + _PATIENCE > now)
        awaited = self.cut_off(_RETURN).union(*self._origins_of_recoveries())
        excused = set(self.broken).union(*(cut.nodes & awaited for cut in alone))
        for node, states in self._lab.node_states().items():
            if states & {"drain", "down"} and node not in excused:
                reason = self._lab.reason(node)
                if settled or reason not in (_SECOND_RUN, KILL_FAILED):
                    self.problems.add(f"healthy node {node} was drained: {reason}")

    def _origins_of_recoveries(self) -> list[frozenset[str]]:
        """Return the nodes of each run that is being recovered, none of which returns meanwhile."""
        shown = ("env", "SLURM_TIME_FORMAT=%s", "scontrol", "--oneliner", "show", "reservation")
        fences = output.reservations(self._lab.run(*shown, root=True)).fences
        return [fence.origin for fence in fences.values()]
