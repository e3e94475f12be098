"""Random faults, refusals and kills of the daemon, and then quiet: every incident must end in time.

Set MAYHEM_SEEDS to run more seeds than the usual few.
"""

import contextlib
import math
import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from harness.memory import WRITES, Killed, Site
from harness.memory_nodes import Nodes
from slurm_nvl.daemon.state import read_state
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.history import LONGEST_RETRY
from slurm_nvl.model.incident import Phase
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import SUPERVISED, Notice
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import with_report
from slurm_nvl.model.rules import RETIRING
from slurm_nvl.model.settings import (
    Config,
    DaemonSettings,
    DefragSettings,
    GuardrailSettings,
    RecoverySettings,
)
from slurm_nvl.policy.job_end import EXTENSION
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.policy.swaps.lineup import lineup_of
from snapshots import ALL_SPARES

RECOVERY = RecoverySettings(
    give_up_after=30, fault_grace=4, stuck_after=8, fence_lease=20, checkpoint_wait=6
)
CONFIG = Config(
    recovery=RECOVERY,
    daemon=DaemonSettings(poll_interval=1),
    guardrails=GuardrailSettings(drains_per_rack=6, percent_drained=100),
    defrag=DefragSettings(enabled=True, min_wait=0, grace=3, interval=1, cooldown=30),
)
FOUND_FAULTS = (119, 163, 372)  # seeds that are always run
STORM, QUIET = 60, 200  # seconds
LATE = 3  # seconds: a poll, Slurm's tick, and a killed daemon's restart
# A refused fence, then a refused requeue, then no room, and at last a fence that must expire.
LONGEST_INCIDENT = (
    RECOVERY.fault_grace + 2 * (RECOVERY.give_up_after + LONGEST_RETRY) + RECOVERY.fence_lease
)


class Mayhem:
    def __init__(self, seed, folder, config=CONFIG):
        self.random, self.site = random.Random(seed), Site(folder, config)
        self.cluster = self.site.cluster
        self.calm_at = self.cluster.now + STORM
        # These stay refused to the end, while others come and go.
        self.for_good = self.random.choice([[], [], [], ["create_fence"], ["update_fence"]])
        self.for_good += self.random.choice([[]] * 5 + [["requeue"], ["delete_fence"]])
        self.site.refusing.update(self.for_good)
        self.first_seen, self.deadlines, self.phases = {}, {}, Counter()
        self.must_not_run_again = set()
        self._last_second = 0

    def run(self):
        site = self.site
        site.daemon().run_once()
        for _ in range(self.random.randint(2, 10)):
            self.submit()
        site.at_each_write, site.at_each_sleep = self.maybe_kill, self.between_passes
        while (left := self.calm_at + QUIET - site.time()) > 0:
            with contextlib.suppress(Killed):
                site.run_for(left)
            self.cluster.sleep(0.2)

    def submit(self):
        size, segment = self.random.choice([(1, 0), (1, 0), (1, 0), (2, 2), (4, 4), (8, 4)])
        borrow = size == 1 and self.random.random() < 0.3
        marks = Marks(segment, borrow=borrow, movable=self.random.random() < 0.8)
        requeue = self.random.random() < 0.9
        self.cluster.submit(size, marks=marks, requeue=requeue, priority=self.random.randint(1, 3))

    def maybe_kill(self):
        if self.site.time() < self.calm_at and self.random.random() < 0.05:
            raise Killed

    def between_passes(self):
        if self._last_second == (second := int(self.site.time())):
            return
        self._last_second = second
        self.check()
        if second >= self.calm_at:
            self.site.refusing.intersection_update(self.for_good)
        elif self.random.random() < 0.4:
            self.something_happens()

    def something_happens(self):
        chance, cluster = self.random, self.cluster
        node = chance.choice(sorted(cluster.nodes))
        job = chance.choice(list(cluster.jobs.values()))
        what = chance.choices(
            ["xid", "crash", "dies", "ends", "cancel", "hold", "submit", "refuse", "relent"],
            [2, 1, 2, 5, 1, 0.5, 4, 2, 3],
        )[0]
        if what == "xid":
            self.site.report(node)
        elif what == "crash" and cluster.nodes[node].in_service:
            cluster.change_node(node, add={"down", "not_responding"}, reason="Not responding")
        elif what == "dies" and job.on_nodes:
            cluster.end_job(job.id, "FAILED")
            if chance.random() < 0.6:
                self.site.report(min(job.nodes))
        elif what == "ends" and job.on_nodes:
            cluster.end_job(job.id, "COMPLETED")
            if not job.marks.warned:  # else that may be its answer to a move's signal
                self.must_not_run_again.add(job.id)
        elif what == "cancel" and not job.ended:
            cluster.end_job(job.id, "CANCELLED")
            self.must_not_run_again.add(job.id)
        elif what == "hold" and job.queued:
            cluster.hold(job.id)
            self.must_not_run_again.add(job.id)
        elif what == "submit":
            self.submit()
        elif what == "refuse":
            self.site.refusing.add(chance.choice(WRITES))
        elif what == "relent":
            self.site.refusing.intersection_update(self.for_good)

    def open_incidents(self):
        """One that is closing and has no fence is over: at most, the owner is yet to be told."""
        held = self.site.slurm.reservations()
        return [
            incident
            for incident in self.site.daemon().preview().incidents
            if incident.phase is not Phase.CLOSING or incident.job_id in {*held.fences, *held.moves}
        ]

    def check(self):
        now, seen = self.site.time(), {}
        for incident in self.open_incidents():
            # A recovery goes by its job, so that a changing id would hide nothing.
            which = incident.id if incident.is_move else incident.failed
            # A whole recovery fits between two looks, and closes with a fence of its own.
            restarted = incident.reason.code is ReasonCode.RUNNING and incident.jobs[0].started
            key = incident.job_id, incident.phase, which, restarted
            # A step that is refused has its own deadline, which replaces the phase's first one.
            refused = incident.phase in (Phase.REQUEUEING, Phase.REQUEUEING_UNFENCED)
            refused = refused or (incident.phase is Phase.SIGNALLING and not incident.is_move)
            deadline = seen[key] = self.deadlines.get(key, incident.deadline)
            grace = RECOVERY.fault_grace + LONGEST_RETRY if refused else 0
            assert now <= deadline + grace + LATE, incident
            age = now - self.first_seen.setdefault(incident.id, now)
            assert age <= LONGEST_INCIDENT, incident
            slurm_is_at_work = incident.phase in (Phase.STOPPING, Phase.LAUNCHING)
            assert math.isfinite(incident.deadline) or slurm_is_at_work, incident
            self.phases[incident.phase] += 1
        self.deadlines = seen
        if int(now) % 3 == 0:
            self.check_next_run()
        assert not any(self.site.job(number).on_nodes for number in self.must_not_run_again)

    def check_next_run(self):
        """Until the time that a plan with no step names, the clock alone brings no step."""
        snapshot, history = read_state(self.site.config, self.site.slurm)
        plan = make_plan(snapshot, self.site.config, history, defragment=False)
        if not plan.actions:
            later = replace(snapshot, now=min(plan.next_run, snapshot.now + 9999) - 0.001)
            history.observe(later, CONFIG.returns)
            early = make_plan(later, self.site.config, history, defragment=False).actions
            assert early == [], (list(map(str, early)), plan.next_run)

    def check_the_end(self):
        snapshot, steps = self.site.slurm.snapshot(), self.site.steps()
        assert all(step.code != ReasonCode.UNSTATED.value for step in steps)
        if not self.for_good:  # else a move is begun and given up again and again
            assert snapshot.reservations.moves == {}
        if "requeue" in self.for_good:  # likewise a recovery
            return
        assert snapshot.reservations.fences == {}
        assert [each for each in self.open_incidents() if not each.is_move] == []
        for job in snapshot.jobs.values():
            in_use = job.nodes.difference(job.swaps.left)
            assert not job.lost_its_script, job
            if job.on_nodes and any(snapshot.nodes[name].failed for name in in_use):
                assert "as it may not be requeued" in job.marks.note, job


class MayhemWithStandbys(Mayhem):
    """Half of its jobs have a standby and a supervisor, and nodes also ask to retire."""

    def submit(self):
        if self.random.random() < 0.5:
            return super().submit()
        segment, signal = self.random.choice([2, 3, 5]), self.random.choice([0, 12])
        marks, requeue = Marks(segment, standby=1, signal=signal), self.random.random() < 0.9
        return self.cluster.submit(
            segment * self.random.randint(1, 2), marks=marks, requeue=requeue
        )

    def something_happens(self):
        super().something_happens()
        if self.random.random() < 0.15:
            node = self.cluster.nodes[self.random.choice(sorted(self.cluster.nodes))]
            if not node.comment:
                self.cluster.change_node(node.name, comment=with_report("", "Xid 94", RETIRING))

    def between_passes(self):
        cluster = self.cluster
        for job in cluster.jobs.values():
            if job.has_standbys and not (cluster.steps.get(job.id) or job.lost_its_script):
                lineup = lineup_of(job, self.site.slurm.snapshot(), sorted(job.lost_nodes))
                if not lineup.unreplaced and job.nodes >= set(lineup.working):
                    cluster.start_step(job.id, SUPERVISED, lineup.working)
        super().between_passes()

    def open_incidents(self):
        """A swap begins with its mark, and goes on only as far as Slurm lets that be changed."""
        stalled = self.site.time() < self.calm_at + LONGEST_RETRY + LATE
        found = super().open_incidents()
        self.phases.update(each.phase for each in found)
        return [each for each in found if not (each.swaps.leaving and stalled)]


class MayhemWithRequests(MayhemWithStandbys):
    """Jobs also ask for restarts, with a node to leave or with none."""

    def something_happens(self):
        super().something_happens()
        job = self.random.choice(list(self.cluster.jobs.values()))
        if job.state == "RUNNING" and self.random.random() < 0.5:
            kind = self.random.choice([Cause.STALL, Cause.OWNER] * 2 + [Notice.QUIET])
            self.site.ask(job, kind, self.random.choice(["", *sorted(job.nodes)]))

    def check_the_end(self):
        super().check_the_end()
        if not self.for_good:
            assert [job for job in self.cluster.jobs.values() if job.on_nodes and job.request] == []


class MayhemOnTheNodes(Mayhem):
    """Jobs die of bugs, of GPUs that only a probe finds broken, and of nodes that are cut off.

    The daemon is still killed at random. Slurm refuses nothing, so no job may be lost to a fault.
    """

    def __init__(self, seed, folder):
        super().__init__(seed, folder, replace(CONFIG, defrag=DefragSettings()))
        self.for_good = []
        self.site.refusing.clear()
        self.nodes, self.seen = Nodes(self.site), Counter()
        self.deaths = {}  # by job: the start of its run, when its work died, and of what

    def submit(self):
        size, standby = self.random.choice([(1, 0), (2, 0), (4, 0), (3, 1), (5, 1)])
        may_resize = self.random.random() < 0.5
        self.cluster.submit(size, marks=Marks(size, standby=standby), may_resize=may_resize)

    def between_passes(self):
        self.nodes.catch_up()
        super().between_passes()

    def something_happens(self):
        chance, nodes = self.random, self.nodes
        working = [
            self.site.job(number)
            for number, run in sorted(nodes.runs.items())
            if run.step_lives and run.host not in nodes.cut and run.started < nodes.now - 1
        ]
        what = chance.choices(["bug", "gpu", "cut", "mend", "submit"], [2, 1, 1, 0.3, 2])[0]
        if what == "submit" or not working:
            return self.submit()
        job = chance.choice(working)
        run = nodes.runs[job.id]
        node = chance.choice(sorted(run.step))
        if what == "mend" and nodes.cut:
            nodes.reconnect(min(nodes.cut))
        # A rack's roll call needs most of its nodes.
        elif what == "cut" and all(name[:3] != node[:3] for name in nodes.cut):
            nodes.cut.add(node)
            if node != run.host and chance.random() < 0.5:
                nodes.kill_the_work(job)
        elif what in ("bug", "gpu"):
            nodes.broken.update([node] if what == "gpu" else [])
            nodes.kill_the_work(job)
            faulty = not job.nodes.isdisjoint(nodes.cut | nodes.broken)
            self.deaths[job.id] = job.started, nodes.now, "fault" if faulty else "bug", what
        return None

    def check(self):
        assert self.nodes.overlaps == []
        now = self.site.time()
        for number, (started, at, why, what) in list(self.deaths.items()):
            job, run = self.site.job(number), self.nodes.runs.get(number)
            if job.on_nodes and run and run.started == started and not run.step_lives:
                waits = 2 if job.has_standbys else 1  # nvl-srun's, and then the hold
                extension = EXTENSION if why == "fault" or job.nodes & self.nodes.cut else 0
                self.deaths[number] = started, at, "fault" if extension else why, what
                assert now <= at + waits * (RECOVERY.fault_grace + extension + LATE), job
            elif job.state != "COMPLETING":
                del self.deaths[number]
                went_on = "swapped" if run and run.started == started else "requeued"
                outcome = "failed" if job.state == "FAILED" else went_on
                assert outcome != "failed" or what != "gpu", job
                assert outcome == "failed" or why == "fault" or self.lost_a_node(number), job
                self.seen[what, outcome] += 1

    def lost_a_node(self, number):
        """Whether we have named one of the job's nodes as failed, and it really was."""
        steps = [step for step in self.site.steps() if step.job == number and step.node]
        named = {step.node for step in steps if step.kind in ("Requeue", "Mark")}
        return bool(named & (self.nodes.cut | self.nodes.broken))

    def check_the_end(self):
        assert self.deaths == {}
        assert self.site.slurm.reservations().fences == {}
        self.seen.update(step.kind for step in self.site.steps())
        for number, run in self.nodes.runs.items():
            assert run.step_lives and run.step.isdisjoint(self.nodes.cut), self.site.job(number)


class MayhemWithAllSpares(Mayhem):
    def __init__(self, seed, folder):
        super().__init__(seed, folder, replace(CONFIG, spares=ALL_SPARES.spares))


def play(kind, seed, folder):
    mayhem = kind(seed, folder / f"{kind.__name__}-{seed}")
    try:
        mayhem.run()
        mayhem.check_the_end()
    except AssertionError as error:
        trail = [f"{s.at:.1f} {s.what} [{s.outcome}]" for s in mayhem.site.steps()[-40:]]
        heading = f"{kind.__name__}, seed {seed}, at {mayhem.site.time():.1f}: {error}"
        pytest.fail("\n".join([heading, *trail]))
    return mayhem


def seeds(pytestconfig):
    usual = 20 if pytestconfig.getoption("--every-release") else 10
    return int(os.environ.get("MAYHEM_SEEDS", usual))


def test_a_fault_fails_no_job_and_a_bug_restarts_none(tmp_path, pytestconfig):
    runs = (play(MayhemOnTheNodes, seed, tmp_path) for seed in range(seeds(pytestconfig)))
    seen = sum((mayhem.seen for mayhem in runs), Counter())
    assert seen.keys() >= {("bug", "failed"), ("gpu", "requeued"), ("gpu", "swapped"), "SetDown"}


def test_every_incident_ends_within_its_deadline(tmp_path, pytestconfig):
    phases, codes, count = Counter(), set(), seeds(pytestconfig)
    runs = [(Mayhem, seed) for seed in sorted({*range(count), 17})]
    runs += [(MayhemWithAllSpares, seed) for seed in (*range(count // 2), *FOUND_FAULTS)]
    runs += [(MayhemWithStandbys, seed) for seed in (*range(count // 2), 24, 75)]
    for kind, seed in runs + [(MayhemWithRequests, seed) for seed in range(count // 2)]:
        mayhem = play(kind, seed, tmp_path)
        phases += mayhem.phases
        codes |= {step.code for step in mayhem.site.steps() if step.outcome == "done"}
    # In memory a launch takes no time, and the others are over within one pass.
    brief = {Phase.LAUNCHING, Phase.PREPARING, Phase.LEAVING, Phase.SWAP_SIGNALLING}
    brief.add(Phase.SWAP_WAITING)  # which takes two faults within seconds: see test_swaps.py
    assert set(Phase) - set(phases) <= brief
    assert codes >= {"making-room", "evicted", "fence-refused", "requeue-refused", "no-fault"}
