"""The pyslurm back end's refusals and its worker, with a synthetic pyslurm in a real process.

What it reads and changes is proven on the real library, in tests/contract.
"""

import json
import os
import subprocess
import sys

import pytest

from slurm_nvl.model.errors import JobEnded, NoAnswer, SlurmError
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.pyslurm_backend import PyslurmBackend

# It does what the file "orders" says at each call, and lists the calls in the file "calls".
_LIBRARY = """
import json, os, pathlib, sys, time, types
from pyslurm.core import reservation
from pyslurm.core.job import job

__version__ = VERSION
HERE = pathlib.Path(__file__).parent

class RPCError(Exception):
    pass

def called(*what):
    with open(HERE / "calls", "a") as calls:
        print(json.dumps(what), file=calls)
    orders = json.loads((HERE / "orders").read_text())
    if "hang" in orders:
        time.sleep(3600)
    if "fatal" in orders:
        sys.exit(orders["fatal"])
    if "refuse" in orders:
        raise RPCError(orders["refuse"])
    return orders

def slurm_init():
    pass

class Job:
    state, user_id, partition, priority, is_batch_job = "PENDING", 0, "gpu", 1, True
    is_requeueable, requeue_count, constraints, licenses = True, 0, [], []
    dependencies = property(lambda self: job.dependency_str_to_dict(self.waits_for))
    exit_code = property(lambda self: job._get_exit_code(self.status or 0)[0])
    name = property(lambda self: (self.label or "").encode("latin-1").decode())

    def __init__(self, number, **attributes):
        vars(self).update(attributes, id=number)

    def __getattr__(self, name):
        return None

    def modify(self, changes):
        called("modify", self.id, changes)

class Reservation:
    flags = property(lambda self: reservation.ReservationFlags(0))

    def __init__(self, name):
        pass

JobSubmitDescription = dict
Jobs = types.SimpleNamespace(
    load=lambda: {n: Job(int(n), **each) for n, each in called("jobs")["jobs"].items()}
)
"""


class Site:
    def __init__(self, folder):
        self.folder, self.library = folder, folder / "pyslurm"
        self.slurm("25.11.7")
        self._program("scontrol", f'echo "$@" >>{folder}/scontrol.log')

    def _program(self, name, line):
        (self.folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.folder / name).chmod(0o755)

    def slurm(self, version):
        self._program("sinfo", f"echo slurm {version}")

    def install(self, version="25.11.2", more=""):
        (self.library / "core/job").mkdir(parents=True, exist_ok=True)
        for name in ("core/job/job.py", "core/reservation.py"):
            (self.library / name).touch()
        (self.library / "__init__.py").write_text(f"VERSION = {version!r}\n{_LIBRARY}\n{more}")
        self.order(jobs={})

    def order(self, **orders):
        (self.library / "orders").write_text(json.dumps(orders))

    def calls(self):
        return [json.loads(line) for line in (self.library / "calls").read_text().splitlines()]


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.syspath_prepend(tmp_path)
    return Site(tmp_path)


def refusal():
    with pytest.raises(SlurmError) as raised:
        PyslurmBackend().require_usable()
    assert not isinstance(raised.value, NoAnswer)
    assert "or set 'daemon.backend: commands' in nvl.yaml" in str(raised.value)
    return str(raised.value)


def test_it_is_refused_where_pyslurm_is_missing(site):
    (site.folder / "pyslurm.py").write_text("raise ModuleNotFoundError(name='pyslurm')")
    assert "is not installed: run pip install 'pyslurm==25.11.*'" in refusal()


def test_it_is_refused_where_pyslurm_does_not_load(site):
    site.install(more="raise ImportError('libslurmfull.so: cannot open shared object file')")
    assert "does not load (libslurmfull.so: cannot open" in refusal()


@pytest.mark.parametrize(("slurm", "release"), [("25.05.8", "25.05"), ("26.11.0", "26.11")])
def test_it_is_refused_where_its_release_is_not_slurms(site, slurm, release):
    site.install("25.11.2")
    site.slurm(slurm)
    said = (
        f"pyslurm 25.11.2 does not work with Slurm {release}: run pip install 'pyslurm=={release}"
    )
    assert said in refusal()


def test_it_is_refused_where_values_would_be_lost(site):
    site.install(more="Job.dependencies = None")
    assert "cannot read jobs through pyslurm 25.11.2" in refusal()


def test_a_release_with_a_leading_zero_is_accepted(site):
    site.install("25.5.0")
    site.slurm("25.05.8")
    assert PyslurmBackend().require_usable() == "25.5.0"


def test_an_upgrade_of_slurm_is_noticed_by_a_daemon_that_runs_on(site, monkeypatch):
    site.install()
    slurm = PyslurmBackend()
    assert slurm.jobs() == {}
    site.slurm("26.05.0")
    monkeypatch.setattr("slurm_nvl.slurm.pyslurm_backend._WORKER_LIFE", 0)
    with pytest.raises(SlurmError, match=r"does not work with Slurm 26\.05"):
        slurm.jobs()


def test_jobs_come_change_and_go(site):
    site.install()
    slurm = PyslurmBackend()
    site.order(jobs={1: {"label": "caf\xe9"}, 2: {"waits_for": "singleton(unfulfilled)"}, 3: {}})
    first = slurm.jobs()
    assert (first["1"].name, first["2"].dependency) == ("caf\udce9", "singleton(unfulfilled)")
    site.order(jobs={1: {"label": "caf\xe9"}, 2: {"state": "FAILED", "status": 128 << 8}})
    second = slurm.jobs()
    assert (list(first), list(second)) == (["1", "2", "3"], ["1", "2"])
    assert (second["1"] is first["1"], second["2"].state, second["2"].troubled) == (
        True,
        "FAILED",
        True,
    )


@pytest.mark.parametrize(
    ("orders", "said"),
    [
        ({"hang": True}, "gave no answer in 0.5 s"),
        ({"fatal": "fatal: no slurm.conf"}, "has ended: fatal: no slurm.conf"),
        ({"refuse": "Unable to contact slurm controller"}, "Unable to contact"),
    ],
)
def test_after_no_answer_a_new_worker_reads_everything_anew(site, orders, said):
    site.install()
    slurm = PyslurmBackend()
    site.order(jobs={1: {}, 2: {}})
    slurm.jobs()
    worker, patient = slurm._worker, slurm._timeout
    site.order(**orders)
    slurm._timeout = 0.5 if "hang" in orders else patient
    with pytest.raises(NoAnswer, match=said):
        slurm.jobs()
    site.order(jobs={2: {}})
    slurm._timeout = patient
    assert (worker.running, list(slurm.jobs())) == (False, ["2"])


def test_a_record_that_cannot_be_read_is_an_error_each_time(site):
    site.install()
    slurm = PyslurmBackend()
    site.order(jobs={1: {"allocated_nodes": "n[1-"}})
    for _ in range(2):
        with pytest.raises(SlurmError, match="cannot read what pyslurm gave"):
            slurm.jobs()


def test_a_change_goes_to_scontrol_only_if_pyslurm_cannot_make_it(site):
    site.install()
    slurm, job = PyslurmBackend(), Job("7", "PENDING", "ann", ("gpu",))
    slurm.update_job(job, marks=Marks(16), priority=5)
    slurm.update_job(job, reservation="")
    slurm.update_job(job, comment="caf\udce9")
    slurm.update_job(Job("7", "PENDING", "ann", ("gpu",), array_task="7_2"), priority=5)
    slurm.update_job(Job("7", "PENDING", "ann", ("gpu",), het_leader="7"), priority=5)
    assert site.calls() == [["modify", 7, {"admin_comment": "nvl:segment=16", "priority": 5}]]
    assert (site.folder / "scontrol.log").read_bytes().splitlines() == [
        b"update JobId=7 ReservationName=",
        b"update JobId=7 Comment=caf\xe9",
        b"update JobId=7_2 Priority=5",
        b"update JobId=7+0 Priority=5",
    ]
    worker = slurm._worker
    site.order(refuse="Job has already finished")
    with pytest.raises(JobEnded):
        slurm.update_job(job, priority=5)
    assert worker.running


def test_the_commands_back_end_loads_none_of_this():
    script = "import sys, slurm_nvl.agent.fence, slurm_nvl.cli.health; print(*sys.modules)"
    assert "pyslurm" not in subprocess.check_output([sys.executable, "-c", script], text=True)
