"""Synthetic fragmented clusters, and an exact solver to hold the planner's cost against."""

from __future__ import annotations

import random
import statistics
from dataclasses import dataclass

from slurm_nvl.model.history import History
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config, DefragSettings
from slurm_nvl.model.snapshot import SPARES, Job, Node, Reservation, Reservations, Snapshot
from slurm_nvl.policy.defrag.proposal import agrees_to_move, move_cost, propose

NOW = 10_000_000
WAITING = "999999"
UNCAPPED = Config(defrag=DefragSettings(enabled=True, moves_per_hour=10_000, min_wait=0))
MIXED = ((1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (3, 1), (4, 1), (4, 1), (6, 1), (8, 1), (4, 2))


def scattered(
    seed: int,
    racks: int,
    waiting: tuple[int, int],
    free: int,
    shapes: tuple[tuple[int, int], ...] = MIXED,
    movable: float = 0.85,
) -> Snapshot:
    """Jobs strewn at random until `free` nodes are left. A shape is a segment size and a count."""
    chance, gpu = random.Random(seed), frozenset({"gpu"})
    blocks = tuple(Rack(f"r{r}", tuple(f"r{r}n{n:02}" for n in range(18))) for r in range(racks))
    room = [list(rack.nodes[:16]) for rack in blocks]
    left, jobs = 16 * racks, dict[str, Job]()
    while left > free:
        segment, count = chance.choice(shapes)
        roomy = [nodes for nodes in room if len(nodes) >= segment]
        if len(roomy) < count or left - segment * count < free:
            continue
        taken = frozenset(n.pop() for n in chance.sample(roomy, count) for _ in range(segment))
        marks = Marks(segment=segment if len(taken) > 1 else 0, movable=chance.random() < movable)
        number, started = str(len(jobs) + 1), NOW - chance.randrange(5400)
        jobs[number] = Job(
            number, "RUNNING", "ada", ("gpu",), taken, len(taken), marks=marks, started=started
        )
        left -= len(taken)
    size, marks = waiting[0] * waiting[1], Marks(segment=waiting[0])
    jobs[WAITING] = Job(WAITING, "PENDING", "ada", ("gpu",), size=size, marks=marks)
    spares = Reservation(SPARES, frozenset(n for r in blocks for n in r.nodes[16:]), 0, NOW * 10)
    nodes = {name: Node(name, partitions=gpu) for rack in blocks for name in rack.nodes}
    return Snapshot(NOW, blocks, nodes, jobs, Reservations(spares))


def least_cost(snapshot: Snapshot) -> float | None:
    """By integer programming: whether each job moves, and its segments in each rack."""
    from scipy.optimize import LinearConstraint, milp

    waiting, racks = snapshot.jobs[WAITING], snapshot.racks
    jobs = [j for j in snapshot.jobs.values() if j is waiting or agrees_to_move(j, UNCAPPED)]
    width = len(racks) + 1  # for each job: it moves, and then its segments by rack
    total = len(jobs) * width
    costs, rules = [0.0] * total, []
    room = [[0] * total for _ in racks]
    for index, job in enumerate(jobs):
        segment, at = job.marks.segment or 1, index * width
        costs[at] = move_cost(job, NOW, UNCAPPED)
        whole, moves = [0] * total, [0] * total
        whole[at : at + width] = [-job.size] + [segment] * len(racks)
        moves[at] = 1
        rules += [LinearConstraint(whole, 0, 0), LinearConstraint(moves, job is waiting, 1)]
        for number, rack in enumerate(racks):
            room[number][at] = -len(job.nodes.intersection(rack.nodes))
            room[number][at + 1 + number] = segment
    free = [sum(node not in snapshot.occupants for node in rack.nodes[:16]) for rack in racks]
    rules.append(LinearConstraint(room, ub=free))
    found = milp(costs, integrality=[1] * total, constraints=rules, options={"mip_rel_gap": 0})
    return float(found.fun) if found.success else None


@dataclass(frozen=True)
class Quality:
    ratios: list[float]  # of the plan's cost to the least, for each case that has both
    missed: int  # cases with a solution and no plan

    @property
    def mean(self) -> float:
        return statistics.mean(self.ratios)


def quality(cases: int) -> Quality:
    """Over that many seeded cases of three to six racks in which some moves can help."""
    ratios, missed, seed = list[float](), 0, 0
    while len(ratios) + missed < cases:
        chance = random.Random(seed := seed + 1)
        segment, count = chance.choice([(16, 1), (16, 1), (16, 2), (8, 2), (12, 1), (8, 3)])
        free = segment * count + chance.randrange(6)
        snapshot = scattered(seed, chance.randint(3, 6), (segment, count), free)
        if least := least_cost(snapshot):
            proposal = propose(snapshot, UNCAPPED, History())
            if proposal.job:
                ratios.append(proposal.cost / least)
            else:
                missed += 1
    return Quality(ratios, missed)
