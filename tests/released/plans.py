"""Prints what the installed package plans for seeded, synthetic snapshots: a line of JSON each.

It uses only the release's import paths, so that `scripts/benchmark release` can run it on both.
"""

import dataclasses
import json
import random
import sys
from dataclasses import replace

from slurm_nvl.core import settings
from slurm_nvl.core.fence import Fence
from slurm_nvl.core.history import History
from slurm_nvl.core.marks import Marks
from slurm_nvl.core.plan import make_plan, plan_starts
from slurm_nvl.core.racks import numbered_racks
from slurm_nvl.core.snapshot import Job, Node, Reservation, Reservations, Snapshot

NOW = 1_000_000
RACKS = numbered_racks(4, 6)
NAMES = [name for rack in RACKS for name in rack.nodes]
AGES = (0, 1, 3, 9, 10, 39, 41, 61, 91, 180, 181, 241, 700)
TROUBLES = (
    ("", "", "[nvl failed: Xid 79]"),
    ("", "", "[nvl failed: Xid 79]"),
    ("", "", "[nvl failed: fabric status of GPU 0 is bad]"),
    ("", "", "[nvl suspect: Xid 94]"),
    ("drain", "nvl: Xid 79", ""),
    ("drain", "nvl: Xid 79", "[nvl clean: 3]"),
    ("drain", "firmware", ""),
    ("drain", "firmware", "[nvl failed: Xid 79]"),
    ("drain", "Prolog error", ""),
    ("down not_responding", "Not responding", ""),
    ("down", "smoke", ""),
    ("not_responding", "", ""),
    ("unknown", "", ""),
)
STATES = (
    *("RUNNING", "RUNNING", "COMPLETING", "COMPLETING", "PENDING", "PENDING", "PENDING"),
    *("FAILED", "NODE_FAIL", "COMPLETED", "CANCELLED", "CONFIGURING", "SUSPENDED"),
)


class Scene:
    """Running and waiting jobs, troubled nodes, and recoveries and a move at any of their steps."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = NOW + self.random.choice([0, 0.4])
        gpu = frozenset({"gpu"})
        self.nodes = {
            name: Node(name, partitions=gpu, features=frozenset(["big"] if self.odds(0.8) else []))
            for name in NAMES
        }
        self.jobs, self.fences, self.moves, self.foreign = {}, {}, {}, {}
        self.spares = frozenset(n for rack in RACKS for n in rack.nodes[4:] if self.odds(0.97))
        self.free = [name for name in NAMES if name not in self.spares]
        if self.odds(0.3):
            start = NOW + self.random.choice([-100, -100, 60, 5000])
            nodes = frozenset(self.random.sample(NAMES, 5))
            self.foreign["team"] = Reservation("team", nodes, start, NOW * 2, self.odds(0.2))
        for add, counts in (
            (self.add_recovery, [0, 0, 1, 1, 2]),
            (self.add_move, [0, 0, 1]),
            (self.add_running, [1, 2, 4, 6]),
            (self.add_waiting, [0, 1, 3]),
        ):
            for _ in range(self.random.choice(counts)):
                add()
        for name in self.random.sample(NAMES, self.random.choice([0, 0, 1, 1, 2, 5])):
            self.trouble(name)

    def odds(self, chance):
        return self.random.random() < chance

    def ago(self):
        return NOW - self.random.choice(AGES)

    def trouble(self, name):
        states, reason, comment = self.random.choice(TROUBLES)
        states = self.nodes[name].states.union(states.split())
        since = self.ago() if reason else 0
        fields = {"states": states, "reason": reason, "comment": comment, "since": since}
        self.nodes[name] = replace(self.nodes[name], **fields)

    def take(self, segment, segments=1):
        taken = []
        for rack in self.random.sample(RACKS, len(RACKS)):
            room = [name for name in rack.nodes if name in self.free]
            if len(room) >= segment and len(taken) < segment * segments:
                taken += room[:segment]
        self.free = [name for name in self.free if name not in taken]
        return frozenset(taken)

    def add_job(self, state, nodes, segment, size=0, marks=None, **fields):
        number = str(len(self.jobs) + 1)
        usual = {
            "borrow": self.odds(0.15),
            "movable": self.odds(0.8),
            "restarts": self.random.choice([0] * 8 + [9, 10]),
        }
        job = Job(
            number,
            state,
            "ada",
            ("gpu",),
            frozenset() if state == "PENDING" else nodes,
            size or len(nodes),
            priority=self.random.randint(1, 3),
            batch=self.odds(0.97),
            requeue=self.odds(0.95),
            submitted=self.ago(),
            time_limit=self.random.choice([600, 36_000, float("inf")]),
            required=frozenset(sorted(nodes)[:1] if self.odds(0.03) else ()),
            excluded=frozenset(self.random.sample(NAMES, 1) if self.odds(0.1) else ()) - nodes,
            marks=Marks(segment, **usual | (marks or {})),
            troubled=self.odds(0.5),
            started=NOW - 500,
            constraint="big" if self.odds(0.05) else "",
        )
        if state == "PENDING" and self.odds(0.2):
            reason = self.random.choice(["JobHeldUser", "launch failed requeued held"])
            job = replace(job, priority=0, reason=reason)
        self.jobs[number] = replace(job, **fields)
        for name in nodes if state == "COMPLETING" else ():
            self.nodes[name] = replace(self.nodes[name], states=frozenset({"idle", "completing"}))
        return self.jobs[number]

    def add_running(self):
        segment = self.random.choice([1, 1, 1, 2, 4])
        if nodes := self.take(segment, self.random.choice([1, 1, 2])):
            first = self.add_job("RUNNING", nodes, segment)
            if self.odds(0.1) and (more := self.take(1)):
                self.jobs[first.id] = replace(first, het_leader=first.id)
                self.add_job("RUNNING", more, 1, het_leader=first.id)
        if self.spares and self.odds(0.1):
            spare = frozenset({self.random.choice(sorted(self.spares))})
            inside = "nvl-spares" if self.odds(0.3) else ""
            self.add_job("RUNNING", spare, 1, marks={"borrow": True}, reservation=inside)

    def add_waiting(self):
        size, segment, marks = self.random.choice(
            [(4, 4, {}), (4, 4, {}), (8, 4, {}), (6, 6, {"full_rack": True})]
            + [(1, 0, {"borrow": True, "moved": self.ago()})] * 2
        )
        inside = "nvl-spares" if size == 1 and self.odds(0.3) else ""
        self.add_job("PENDING", frozenset(), segment, size, marks, reservation=inside)

    def add_recovery(self):
        segment = self.random.choice([2, 4])
        if not (origin := self.take(segment, self.random.choice([1, 2]))):
            return
        victim, name = min(origin), f"nvl-fence-{len(self.jobs) + 1}"
        if self.odds(0.8):
            self.trouble(victim)
        nodes, cause = origin, frozenset()
        if self.odds(0.7):
            spare = sorted(n for n in self.spares if n[:3] == victim[:3])[:1]
            nodes, cause = (origin - {victim}).union(spare), frozenset({victim})
            if self.odds(0.8):
                self.spares -= nodes
        state, inside = self.random.choice(STATES), self.odds(0.4)
        marks = {"moved": self.ago()} if inside else {}
        if self.foreign and inside and self.odds(0.5):
            marks |= {"home": "team", "priority": self.random.choice([0, 1])}
        home = "team" if self.foreign and self.odds(0.3) else ""
        on = nodes if inside else origin
        job = self.add_job(state, on, segment, 0, marks, reservation=name if inside else home)
        until = NOW + self.random.choice([30, 60, 61, 119])
        if self.odds(0.95):
            number = job.id if self.odds(0.97) else str(90 + len(self.jobs))
            self.fences[number] = Fence(number, "ada", nodes, origin, self.ago(), until, cause)

    def add_move(self):
        since, until = self.ago(), NOW + self.random.choice([30, 119, 119])
        if not (room := self.take(4)):
            return
        serves = str(len(self.jobs) + 1)
        state = self.random.choice(["PENDING"] * 30 + list(STATES))
        inside = f"nvl-fence-{serves}" if self.odds(0.3) else ""
        self.add_job(state, room, 4, marks={"moved": self.ago()}, reservation=inside)
        for name in sorted(room)[: self.random.choice([0, 1, 1, 2])]:
            if to := self.take(1):
                self.add_mover(frozenset({name}), to, since, until, serves)
        if self.odds(0.9):
            self.moves[serves] = Fence(serves, "ada", room, room, since, until, serves=serves)

    def add_mover(self, origin, to, since, until, serves):
        number, marks, inside = str(len(self.jobs) + 1), {"movable": self.odds(0.95)}, ""
        state, signalled = self.random.choice(["RUNNING"] * 8 + list(STATES)), 0
        if self.odds(0.75):
            note = f"told to checkpoint, to make room for job {serves}"
            marks |= {"moves": 1, "warned": since, "note": note}
            signalled = since + 1 if self.odds(0.9) else 0
            if self.odds(0.2):
                inside = f"nvl-fence-{number}"
                marks |= {"moved": since + 2, "note": f"moved to make room for job {serves}"}
        self.add_job(state, to if inside else origin, 1, marks=marks, reservation=inside)
        number = number if self.odds(0.97) else str(90 + len(self.jobs))
        fence = Fence(number, "ada", to, origin, since, until, serves=serves, signalled=signalled)
        self.moves[number] = fence

    def snapshot(self):
        spares = Reservation("nvl-spares", self.spares, 0, NOW * 100)
        pause = "paused by root" if self.odds(0.01) else None
        held = Reservations(spares, self.fences, self.foreign, pause, self.moves)
        return Snapshot(self.now, RACKS, self.nodes, self.jobs, held)

    def config(self):
        return settings.Config(
            rack=settings.Shape(6, 4, 2),
            defrag=settings.DefragSettings(enabled=self.odds(0.8), payoff=0),
            guardrails=settings.GuardrailSettings(drains_per_rack=self.random.choice([1, 4, 4])),
            returns=settings.ReturnSettings(repair_command="true" if self.odds(0.2) else ""),
        )


def plain(value):
    """Every field that the release has, and none that was added since."""
    if dataclasses.is_dataclass(value):
        added = ("code", "incident", "opened", "unknown")
        names = [each.name for each in dataclasses.fields(value) if each.name not in added]
        return {name: plain(getattr(value, name)) for name in names}
    return sorted(value) if isinstance(value, frozenset) else value


def planned(seed):
    scene = Scene(seed)
    snapshot, config, history = scene.snapshot(), scene.config(), History()
    history.observe(snapshot, config.returns)
    plan, starts = make_plan(snapshot, config, history), plan_starts(snapshot, config)
    return {
        "steps": [[str(step) for step in sequence] for sequence in plan.sequences],
        "fields": [plain(step) for step in plan.actions],
        "fast path": starts and [plain(step) for step in starts],
        "said": [sorted(plan.notes), plan.alerts, plan.news, plan.waits, plan.stopped],
    }


if __name__ == "__main__":
    for number in range(int(sys.argv[1])):
        print(json.dumps(planned(number)))
