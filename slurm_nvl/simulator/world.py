"""The simulated cluster: its nodes, its running jobs and its clock. It decides nothing."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from slurm_nvl.model.keep_record import LONGEST_STAY
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import SUPERVISED
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.spans import YEAR
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.policy.swaps.lineup import Lineup
from slurm_nvl.simulator.free_nodes import FreeNodeIndex
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import Assumptions, SimulatedPolicy
from slurm_nvl.simulator.tally import Tally

START = 10 * YEAR  # to the planners, a time of 0 means "never"
PARTITION = "simulated"


@dataclass(eq=False, slots=True)
class Task:
    """A job's state during a replay."""

    number: int
    work: Work
    size: int
    segment: int
    group: int
    left: float  # seconds of work at full speed
    limit: float
    marks: Marks
    submitted: float
    filler: bool = False  # of the backlog
    nodes: frozenset[str] = frozenset()
    started: float = 0
    due: float = 0  # when its time limit ends
    speed: float = 1
    runs: int = 0
    queued: bool = False
    first: bool = False  # in line, until it starts
    reservation: str = ""
    failed_on: frozenset[str] = frozenset()  # where it was when a node failed, until it restarts
    survivors: frozenset[str] = frozenset()
    # `size` and `segment` count working nodes only. Its nodes and marks count the standbys too.
    working: frozenset[str] = frozenset()  # if it has standbys
    stints: int = 0  # each begins with a start or a swap
    stint_began: float = 0
    overhead: float = 0  # the seconds of this stint that come before any work
    unshared: float = 0  # the seconds of its work that only its kept folder has
    hangs_with: float = 0  # the seconds of work left when it hangs; 0 once it has, or if never

    @property
    def allocated(self) -> int:
        return self.size // self.segment * self.marks.segment if self.marks.standby else self.size

    @property
    def place_in_line(self) -> tuple[bool, int]:
        return not self.first, self.number

    def view(self) -> Job:
        """Return the job as the planners would see it in Slurm."""
        return Job(
            str(self.number),
            "RUNNING" if self.nodes else "PENDING",
            "user",
            (PARTITION,),
            self.nodes,
            self.allocated,
            reservation=self.reservation,
            submitted=int(self.submitted),
            time_limit=self.limit,
            marks=self.marks,
            started=int(self.started),
            steps=(JobStep(self.stints, SUPERVISED, self.working),) if self.working else (),
        )


class World:
    def __init__(
        self, racks: Sequence[Rack], config: Config, policy: SimulatedPolicy, assumed: Assumptions
    ) -> None:
        self.racks, self.config, self.policy, self.assumed = tuple(racks), config, policy, assumed
        self.now: float = START
        self.tally = Tally()
        # The time for which a job sat on a dead node is charged to its next start.
        self._notice = assumed.mishaps.notice(ours=policy.recovery)
        self.rack_number = {node: n for n, rack in enumerate(racks) for node in rack.nodes}
        self.holder: dict[str, Task] = {}
        self.running: dict[Task, None] = {}
        self.down, self.spares, self.fenced = set[str](), set[str](), set[str]()
        self.last_spares = set[str]()  # those of the spares that short jobs may use
        self.room, self.idle_spares, self.room_for_short_jobs = (
            FreeNodeIndex(racks, config.rack.nodes, assumed.packs_single_nodes) for _ in range(3)
        )
        self.heavy_racks = 0  # a mask
        self.changed: set[int] = set()  # racks; the scheduler empties it
        self.on_change: Callable[[Task], None] = lambda task: None  # it started or stopped
        self.starts: list[tuple[float, int, frozenset[str]]] | None = None  # a log, if wanted
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()
        self.refresh(self.rack_number)

    def at(self, time: float, action: Callable[[Any], None], subject: Any = None) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, subject))

    def advance(self, end: float) -> bool:
        """Go to the next moment that has events, and run them. Return False at `end`."""
        events, tally = self._events, self.tally
        time = min(events[0][0], end) if events else end
        passed, self.now = time - self.now, time
        tally.healthy += passed * (len(self.rack_number) - len(self.down))
        tally.busy += passed * len(self.holder)
        tally.idle_spares += passed * self.idle_spares.total
        while events and events[0][0] == time < end:
            _, _, action, subject = heapq.heappop(events)
            action(subject)
            tally.events += 1
        return time < end

    def refresh(self, nodes: Iterable[str]) -> None:
        """Update the indexes of free nodes. Call it after any change to these nodes."""
        last_spares = self.last_spares
        for node in nodes:
            rack, spare = self.rack_number[node], node in self.spares
            idle = not (node in self.holder or node in self.down or node in self.fenced)
            self.room.mark(node, rack, idle and not spare)
            self.idle_spares.mark(node, rack, idle and spare)
            self.room_for_short_jobs.mark(node, rack, idle and (not spare or node in last_spares))
            self.changed.add(rack)

    def start(self, task: Task, nodes: Iterable[str]) -> None:
        if self.now > task.submitted + LONGEST_STAY:
            self._lose_the_kept_folder(task)
        task.nodes, task.started, task.runs = frozenset(nodes), self.now, task.runs + 1
        if task.marks.standby:
            task.working = frozenset(Lineup(self.racks, task.nodes, task.marks).working)
        task.speed = 1 - self.assumed.cut_loss if self._count_cuts(task) else 1
        task.due = self.now + (self._overhead(task) + task.limit) / task.speed
        self.holder |= dict.fromkeys(task.nodes, task)
        self.running[task] = None
        self.refresh(task.nodes)
        self._resume(task, self._overhead(task) + (self._notice if task.failed_on else 0))
        if task.runs == 1 and not task.filler:
            self.tally.waited(task.work.nodes, self.now - task.submitted)
        if task.failed_on:
            now, before = self._by_rack(task.nodes), self._by_rack(task.failed_on)
            same_racks = now.keys() == before.keys() if task.marks.standby else now == before
            in_place = same_racks and task.survivors <= task.nodes
            self.tally.in_place += in_place
            self.count_time_out(task, in_place)
            task.failed_on = frozenset()
        if self.starts is not None:
            self.starts.append((self.now - START, task.number, task.nodes))
        self.on_change(task)

    def count_time_out(self, task: Task, in_place: bool = False) -> None:
        """Tally how long a fault has kept the job off its nodes, if it is a large one."""
        if task.failed_on and task.size >= self.config.rack.slice:
            self.tally.large_outages.append((in_place, self._notice + self.now - task.submitted))

    def stop(self, task: Task, checkpoints: bool, is_over: bool = False) -> None:
        """End its run, keeping all of its work or that up to its last checkpoint."""
        self._count_work(task, checkpoints)
        task.left = 0 if is_over else task.left
        nodes, task.nodes, task.submitted = task.nodes, frozenset(), self.now
        task.working = frozenset()
        if not nodes.isdisjoint(self.down) and not task.filler:
            task.failed_on, task.survivors = nodes, nodes - self.down
            self.tally.interruptions += 1
        del self.running[task]
        self._release(task, nodes)

    def swap(self, task: Task, working: Iterable[str]) -> None:
        """Start the job's step again from its last checkpoint, on these nodes."""
        self._count_work(task, checkpoints=False)
        task.working = frozenset(working)
        self._resume(task, self.assumed.swap_time + self._notice)
        self.tally.swaps += 1
        self.tally.interruptions += 1
        self.tally.in_place += 1
        if task.size >= self.config.rack.slice:
            self.tally.large_outages.append((True, self._notice))
        self.on_change(task)

    def take_out(self, task: Task, nodes: frozenset[str]) -> None:
        task.nodes -= nodes
        self._release(task, nodes)

    def _release(self, task: Task, nodes: frozenset[str]) -> None:
        for node in nodes:
            del self.holder[node]
        self.refresh(nodes)
        self.on_change(task)

    def _resume(self, task: Task, overhead: float) -> None:
        overhead += self.assumed.keep_restore if task.unshared else 0
        task.stints, task.stint_began, task.overhead = task.stints + 1, self.now, overhead
        hangs = 0 < task.hangs_with < task.left
        length = (task.left - task.hangs_with if hangs else task.left) / task.speed
        if task.work.fails and self.policy.recovery and not hangs:
            task.overhead += self.assumed.mishaps.hold
        self.at(
            self.now + task.overhead + length,
            self._hang if hangs else self._end,
            (task, task.stints),
        )

    def _hang(self, run: tuple[Task, int]) -> None:
        """Restart a hung job from its last checkpoint, on the same nodes under every policy."""
        (task, stints), mishaps = run, self.assumed.mishaps
        if task.nodes and task.stints == stints:
            self._count_work(task, checkpoints=False)
            task.hangs_with = 0
            self.tally.hangs += 1
            unnoticed = mishaps.our_hang if self.policy.recovery else mishaps.stock_hang
            self._resume(task, unnoticed + self.assumed.restart_time)

    def _count_work(self, task: Task, checkpoints: bool) -> None:
        elapsed = self.now - task.stint_began
        working = max(0, elapsed - task.overhead)
        if checkpoints:
            kept, task.unshared = working, 0
        else:
            kept = self._saved_of(task, working)
        self._credit(task, kept)
        self.tally.redone += task.size * elapsed

    def _saved_of(self, task: Task, working: float) -> float:
        """Return how much of this stint's work the job has saved, and note where it is.

        That is less than nothing if it loses the kept folder that the stint began with.
        """
        assumed, before = self.assumed, task.unshared
        shared = working - (before + working) % assumed.checkpoint_interval
        kept, lost_nodes = shared, len((task.working or task.nodes) & self.down)
        if assumed.keep_interval and self.policy.recovery and lost_nodes < min(2, task.size):
            safe = max(0, working - assumed.keep_lag)
            kept = max(shared, safe - safe % assumed.keep_interval)
        task.unshared = kept - shared
        return kept

    def _lose_the_kept_folder(self, task: Task) -> None:
        self._credit(task, -task.unshared)
        task.unshared = 0

    def _credit(self, task: Task, kept: float) -> None:
        """Count these seconds as work that lasts, and not as work that is redone."""
        task.left -= kept * task.speed
        self.tally.kept += task.size * kept * task.speed
        if task.filler:
            self.tally.backlog += task.size * kept
        self.tally.slowed += task.size * kept * (1 - task.speed)
        self.tally.redone -= task.size * kept

    def _end(self, run: tuple[Task, int]) -> None:
        task, stints = run
        if task.nodes and task.stints == stints:
            self.stop(task, checkpoints=not task.work.fails, is_over=True)
            self.tally.finished += not task.filler

    def _overhead(self, task: Task) -> float:
        restart = self.assumed.restart_time if task.runs > 1 else 0
        return restart + self.assumed.mishaps.prolog_and_epilog

    def _by_rack(self, nodes: Iterable[str]) -> Counter[int]:
        return Counter(map(self.rack_number.__getitem__, nodes))

    def _count_cuts(self, task: Task) -> int:
        """Tally the job's groups, and return how many are cut. Ranks follow the racks' order."""
        if task.group < 2:
            return 0
        counts = self._by_rack(task.working or task.nodes)
        edges = itertools.accumulate(counts[rack] for rack in sorted(counts)[:-1])
        cuts = len({edge // task.group for edge in edges if edge % task.group})
        self.tally.groups += task.size // task.group
        self.tally.groups_cut += cuts
        return cuts
