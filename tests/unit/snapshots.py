"""Synthetic snapshots, written in a line or two."""

from dataclasses import replace

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config, SpareSettings
from slurm_nvl.model.snapshot import Job, Node, Reservation, Reservations, Snapshot
from slurm_nvl.policy.plan import make_plan

NOW = 1_000_000
RACKS = tuple(Rack(name, expand(f"{name}[01-18]")) for name in "abc")
ALL_SPARES = Config(spares=SpareSettings("all"))  # which `snapshot` shows by default
TWO_RACKS = "a[01-16],b[01-16]"
REPORT = {"comment": "[nvl failed: Xid 79]"}
DRAINED = {"states": frozenset({"idle", "drain"}), "reason": "nvl: Xid 79"}
UNHEARD = {"states": frozenset({"unknown"})}
MAINTENANCE = {"states": frozenset({"idle", "drain"}), "reason": "firmware"}


def nodes(text):
    return frozenset(expand(text))


def job(number, on=TWO_RACKS, state="RUNNING", marks=None, **fields):
    fields.setdefault("size", len(nodes(on)))
    marks = Marks(**({"segment": 16} if marks is None else marks))
    return Job(str(number), state, "ada", ("gpu",), nodes(on), marks=marks, **fields)


def fence(number, on=TWO_RACKS, origin=TWO_RACKS, cause="", age=1):
    return Fence(str(number), "ada", nodes(on), nodes(origin), NOW - age, NOW + 100, nodes(cause))


def snapshot(*jobs, changed=(), spares="a[17-18],b[17-18],c[17-18]", fences=(), foreign=()):
    found = {name: Node(name, partitions=frozenset({"gpu"})) for r in RACKS for name in r.nodes}
    for listed, fields in dict(changed).items():
        found |= {name: replace(found[name], **fields) for name in expand(listed)}
    reservations = Reservations(
        Reservation("nvl-spares", nodes(spares), 0, NOW * 100) if spares else None,
        {item.job: item for item in fences},
        {item.name: item for item in foreign},
    )
    return Snapshot(NOW, RACKS, found, {item.id: item for item in jobs}, reservations)


def steps(state, config=None):
    return [str(action) for action in make_plan(state, config or ALL_SPARES).actions]
