"""A node's score: how much has gone wrong on it lately. A lemon is a node with a high one."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slurm_nvl.model.settings import LemonSettings
from slurm_nvl.model.spans import DAY

FAULT, NAMED, EXCLUDED, FAILED_JOB = "fault", "named", "excluded", "failed-job"
RELAPSE = "relapse"  # a fault within a day of the node's return

LEAST_RISK = 0.01  # a lower score counts for nothing

_RELAPSE_WEIGHT = 0.25
_USERS_WEIGHTS = {NAMED: 0.5, EXCLUDED: 0.25, FAILED_JOB: 0.25}


class Sign(NamedTuple):
    """One thing that counts against a node."""

    node: str
    kind: str
    at: float
    user: str = ""
    detail: str = ""  # a fault's cause, or a job's id
    nodes: frozenset[str] = frozenset()  # of a failed job
    until: float = 0  # when the node was back after a fault


class Score(NamedTuple):
    node: str
    score: float
    evidence: list[tuple[Sign, float]]  # each with what it adds


def score_nodes(
    signs: Iterable[Sign], now: float, settings: LemonSettings, fleet: int
) -> list[Score]:
    """Score each node by its signs up to `now`, the worst first. `fleet` is the node count."""
    by_node: dict[str, list[Sign]] = defaultdict(list)
    for sign in sorted(sign for sign in signs if sign.at <= now):
        by_node[sign.node].append(sign)
    # Broken programs fail everywhere, so it takes more users' failures than a usual node has.
    failing = [len({s.user for s in own if s.kind == FAILED_JOB}) for own in by_node.values()]
    usual = statistics.median([*failing, *[0] * max(1, fleet - len(failing))])

    def faded(sign: Sign, weight: float) -> tuple[Sign, float]:
        return sign, weight * 0.5 ** ((now - sign.at) / settings.half_life)

    scores = []
    for node, own in by_node.items():
        weighed = (*_faults(own), *_from_users(own, more_than=max(2 * usual, 1)))
        evidence = [faded(sign, weight) for sign, weight in weighed]
        if (score := sum(weight for _, weight in evidence)) >= LEAST_RISK:
            scores.append(Score(node, score, evidence))
    return sorted(scores, key=lambda each: (-each.score, each.node))


def _faults(own: list[Sign]) -> Iterator[tuple[Sign, float]]:
    """Yield a node's faults with weights. A relapse weighs less: it is mostly the same fault."""
    back = -float(DAY)
    for sign in (sign for sign in own if sign.kind == FAULT):
        if sign.at < back + DAY:
            yield sign._replace(kind=RELAPSE), _RELAPSE_WEIGHT
        else:
            yield sign, 1
        back = max(sign.at, sign.until)


def _from_users(own: list[Sign], more_than: float) -> Iterator[tuple[Sign, float]]:
    """Yield each user's strongest sign with its weight. One user alone counts for nothing."""
    failed = {sign.user: sign for sign in own if sign.kind == FAILED_JOB}
    only_link = len(failed) > more_than and _have_one_node_in_common(failed.values())
    counted = [sign for sign in own if sign.kind in (NAMED, EXCLUDED)]
    counted += failed.values() if only_link else ()
    strongest = {s.user: s for s in sorted(counted, key=lambda sign: _USERS_WEIGHTS[sign.kind])}
    for sign in strongest.values() if len(strongest) > 1 else ():
        yield sign, _USERS_WEIGHTS[sign.kind]


def _have_one_node_in_common(jobs: Iterable[Sign]) -> bool:
    return len(frozenset.intersection(*(job.nodes for job in jobs))) == 1
