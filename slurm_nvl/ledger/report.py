"""The report's figures, as one record that the text, the JSON and the page are all made from."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_nvl.daemon.records import Fault, Records
from slurm_nvl.ledger.costs import CLASSES, ESTIMATED, Costs, JobTime
from slurm_nvl.ledger.past_incidents import PastIncident
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config
from slurm_nvl.model.spans import HOUR
from slurm_nvl.policy.lemons import Score, score_nodes

Record = dict[str, Any]

# What stock Slurm takes by default, in seconds. The first and last are measured.
STOCK_RESTART, STOCK_DEAD_NODE, OUR_RESTART = 130, 300, 3
_MISSED_EARLY = "not responding"  # starts the cause of a node that we missed before Slurm would
_ONE_RACK_FAULT = 120  # seconds within which a rack's nodes report the fault that they share


@dataclass
class Report:
    since: float
    until: float
    config: Config
    costs: Costs
    racks: Sequence[Rack] = ()
    records: Records | None = None  # where this user may read the journal
    one_job: bool = False
    has_accounting: bool = True
    notes: list[str] = field(default_factory=list)

    def record(self) -> Record:
        costs, faults, lost = self.costs, self._faults(), self._lost_by_class()
        listed = sorted(costs.jobs, key=lambda job: -(job.lost + job.between_runs) * job.nodes)
        scores = self._scores()
        lemons = [each for each in scores if each.score > self.config.lemons.threshold]
        return {
            "since": self.since,
            "until": self.until,
            "lost_node_hours": sum(each["node_hours"] for each in lost.values()),
            "lost_by_class": lost,
            "allocated_node_hours": costs.allocated / HOUR if self.has_accounting else None,
            "estimates": self._estimates(faults),
            "outcomes": _outcomes(costs.incidents),
            "incidents": list(map(_incident, costs.incidents)),
            "faults": faults,
            "faults_by_cause": dict(Counter(fault["cause"] for fault in faults).most_common()),
            "faults_by_rack": dict(Counter(fault["rack"] for fault in faults).most_common()),
            "lemons": list(map(_lemon, lemons)),
            "scores": {each.node: round(each.score, 2) for each in scores},
            "job_count": costs.job_count,
            "jobs": list(map(_job, listed)),
            "notes": self.notes,
        }

    def _lost_by_class(self) -> dict[str, Record]:
        hours = {name: self.costs.node_seconds[name] / HOUR for name in CLASSES}
        estimated = set(ESTIMATED)
        if not self.has_accounting:
            del hours["holds"]
        if self.records is None:
            del hours["noticing"], hours["stopping"]
        if self.records is None or self.one_job:
            del hours["idle_spares"]
        else:
            rows = (idle for hour, idle in self.records.spares if hour + HOUR > self.since)
            hours["idle_spares"] = sum(rows) / HOUR
        return {
            name: {"node_hours": value, "basis": "estimated" if name in estimated else "measured"}
            for name, value in hours.items()
        }

    def _faults(self) -> list[Record]:
        """Return the period's faults. One that a whole rack has shared counts once."""
        blamed = {node for incident in self.costs.incidents for node in incident.nodes}
        found: list[Record] = []
        shared: dict[str, Record] = {}  # by rack: its latest
        for fault in self.records.faults if self.records else ():
            if fault.at < self.since or (self.one_job and fault.node not in blamed):
                continue
            earlier = shared.get(fault.rack) if fault.shared else None
            if earlier and fault.at < earlier["at"] + _ONE_RACK_FAULT:
                earlier["nodes"] = sorted({*earlier["nodes"], fault.node})
                earlier["jobs"] |= _jobs_under(fault)
                continue
            found.append(_fault(fault))
            if fault.shared:
                shared[fault.rack] = found[-1]
        return found

    def _scores(self) -> list[Score]:
        if not self.records or self.one_job:
            return []
        fleet = sum(len(rack.nodes) for rack in self.racks)
        return score_nodes(self.records.signs, self.until, self.config.lemons, fleet)

    def _estimates(self, faults: list[Record]) -> Record:
        """Compare node-hours with stock Slurm, given a perfect health check and room to restart."""
        ours = stock = 0.0
        for incident in self.costs.incidents:
            if incident.kind == Cause.NODE_FAULT.value and incident.seconds is not None:
                dead = incident.cause.startswith(_MISSED_EARLY)
                ours += incident.size * incident.seconds
                stock += incident.size * max(
                    STOCK_RESTART + dead * STOCK_DEAD_NODE, incident.seconds
                )
        unmet = sum(sum(fault["jobs"].values()) for fault in faults if not fault["acting"])
        return {
            "until_running_again": ours / HOUR,
            "with_stock_slurm": stock / HOUR,
            "acting_would_have_saved": unmet * (STOCK_RESTART - OUR_RESTART) / HOUR,
        }


def _jobs_under(fault: Fault) -> dict[str, int]:
    pairs = (each.rpartition(":") for each in fault.jobs.split())
    return {job: int(size) for job, _, size in pairs}


def _fault(fault: Fault) -> Record:
    return {
        "at": fault.at,
        "until": fault.until,
        "nodes": [fault.node],
        "rack": fault.rack,
        "cause": fault.cause,
        "jobs": _jobs_under(fault),
        "acting": bool(fault.acting),
    }


def _incident(incident: PastIncident) -> Record:
    names = ("id", "job", "nodes", "cause", "kind", "outcome", "began", "seconds", "size")
    basis = "measured" if incident.measured else "estimated"
    return {name: getattr(incident, name) for name in names} | {"basis": basis}


def _outcomes(incidents: Iterable[PastIncident]) -> dict[str, Record]:
    times: dict[str, list[float | None]] = defaultdict(list)
    for incident in incidents:
        times[incident.outcome].append(incident.seconds)

    def summary(seconds: list[float | None]) -> Record:
        known = sorted(each for each in seconds if each is not None)
        ranks = {f"p{share}": math.ceil(len(known) * share / 100) - 1 for share in (50, 90, 99)}
        return {"count": len(seconds)} | {
            k: known[at] if known else None for k, at in ranks.items()
        }

    return {name: summary(times[name]) for name in sorted(times, key=lambda n: -len(times[n]))}


def _lemon(score: Score) -> Record:
    evidence = [
        {"kind": sign.kind, "at": sign.at, "user": sign.user, "detail": sign.detail, "adds": weight}
        for sign, weight in score.evidence
    ]
    return {"node": score.node, "score": score.score, "evidence": evidence}


def _job(job: JobTime) -> Record:
    names = ("job", "user", "nodes", "elapsed", "productive", "lost", "between_runs", "effective")
    return {name: getattr(job, name) for name in names} | {"lost_by_class": dict(job.lost_by_class)}
