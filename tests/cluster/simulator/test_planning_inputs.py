"""The simulator beside a real cluster, and its readers on a real slurmdbd's output."""

import base64
import math

import pytest

from harness.cluster import wait
from pages import blocks, run_here
from restarts import PATIENT
from slurm_nvl.model.racks import numbered_racks
from slurm_nvl.model.settings import Config
from slurm_nvl.simulator.faults import Outage
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import ALL_POLICIES, POLICIES, Assumptions
from slurm_nvl.simulator.read_faults import SACCTMGR, read_faults
from slurm_nvl.simulator.read_jobs import SACCT, read_jobs
from slurm_nvl.simulator.replay import Replay, Scenario

pytestmark = pytest.mark.full_racks

STEP = 100_000  # simulated seconds
# A job is its nodes, its flag, and the step at which it ends. A name is a node that fails.
SCRIPT = [
    (32, "", 6),
    (4, "movable", 99),
    (12, "", 9),
    (2, "borrow", 6),
    "r02n05",  # an idle spare replaces it
    "r03n09",  # the borrower gives way, and is lent other spares
    None,
    (10, "", 99),
    (10, "", 99),
    None,
    (16, "", 99),  # the movable job makes room
    (1, "", 99),
]


def as_placed(nodes):
    """The borrower has both of r03's spares, and the daemon takes whichever it leaves first."""
    return sorted(node.replace("r03n18", "r03n17") for node in nodes)


def simulated(release):
    jobs, outages = [], []
    for step, event in enumerate(SCRIPT):
        if isinstance(event, str):
            outages.append(Outage(event, step * STEP, 99 * STEP))
        elif event:
            nodes, flag, end = event
            flags = {flag: True} if flag else {}
            jobs.append(Work(step * STEP, nodes, (end - step) * STEP, group=1, **flags))
    scenario = Scenario(
        numbered_racks(3, 18),
        jobs,
        outages,
        len(SCRIPT) * STEP,
        assumed=Assumptions(release=release),
    )
    replay = Replay(scenario, POLICIES["defrag"])
    replay.world.starts = []
    replay.run()
    return replay.world.starts


@pytest.mark.all_spares
def test_the_simulator_and_the_lab_place_recover_and_move_alike(cluster, release):
    cluster.configure("defrag: {enabled: true, grace: 1, min_wait: 0, interval: 0.5}")
    starts, runs, ends = simulated(release), {}, {}
    assert [job for _, job, _ in starts] == [1, 2, 3, 4, 1, 1, 4, 5, 6, 7, 2, 8]
    for step, event in enumerate(SCRIPT):
        if isinstance(event, str):
            cluster.lab.fail(event)
        elif event:
            nodes, flag, end = event
            options = [f"-N{nodes}", *[f"--nvl-{flag}"] * bool(flag)]
            ends[cluster.submit(*options, script=PATIENT, using="nvl-sbatch")] = end
        for job in (job for job, end in ends.items() if end == step):
            cluster.run("scancel", job)
            cluster.wait_state(job, "CANCELLED")
        for at, number, nodes in starts:
            if at // STEP == step:
                job, runs[number] = str(number), runs.get(number, -1) + 1
                if number == 4 and runs[number]:  # past Slurm's two minutes
                    cluster.admin("update", f"JobId={job}", "StartTime=now+1")
                placed = cluster.wait_for_tasks(job, runs[number]).nodes
                assert as_placed(placed) == as_placed(nodes), (step, job)
        wait("calm", lambda: not any(view.reservation for view in cluster.jobs().values()))
        cluster.wait_no_fence()
    assert {int(job): view.restarts for job, view in cluster.jobs().items()} == runs


# Only Slurm 26.05 is steered.
@pytest.mark.parametrize("release", [pytest.param("24.11", marks=pytest.mark.thorough), "26.05"])
@pytest.mark.both_releases
def test_the_simulator_and_the_lab_steer_and_wait_for_a_guest_alike(cluster, release):
    """A step is a minute. The guest ends in step 7, and one of the two faults is in its rack."""
    sizes, guest, faults = [32, 1, 8, 1, 1], 5, {5: "r02n05", 6: "r03n09"}
    jobs = [Work(60 * step, size, 9999, group=1) for step, size in enumerate(sizes)]
    jobs[guest - 1] = Work(60 * (guest - 1), 1, 60 * 3, limit=600)
    outages = [Outage(node, 60 * step, 9999) for step, node in faults.items()]
    scenario = Scenario(
        numbered_racks(3, 18), jobs, outages, 480, assumed=Assumptions(release=release)
    )
    replay = Replay(scenario, ALL_POLICIES["default"])
    starts = replay.world.starts = []
    replay.run()
    assert all(min(nodes)[3:] in ("n17", "n18") for _, job, nodes in starts if job in (2, 4, 5))
    assert (starts[-1][0] // 60, starts[-1][1]) == (7, 1)

    runs = {}
    for step in range(8):
        if step < len(sizes):
            cluster.submit(f"-N{sizes[step]}", *["--time=10"] * (step == guest - 1))
        elif step in faults:
            cluster.lab.fail(faults[step])
            wait("the drain", lambda node=faults[step]: node in cluster.drained())
        else:
            assert cluster.job("1").state != "RUNNING"
            cluster.run("scancel", str(guest))
        for job, nodes in ((str(job), nodes) for at, job, nodes in starts if at // 60 == step):
            runs[job] = runs.get(job, -1) + 1
            assert cluster.wait_for_tasks(job, runs[job]).nodes == nodes, (step, job)
        cluster.wait_for_a_pass()
    assert {job: view.restarts for job, view in cluster.jobs().items()} == runs


def put_healthy_nodes_away(cluster):
    """slurmdbd keeps an event for each, though neither is a fault."""
    wait("idle nodes", lambda: not cluster.run("squeue", "-h", "--states=COMPLETING").strip())
    settings = (
        "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTimeout=1\n"
        "PartitionName=saving Nodes=r01n10 SuspendTime=86400\n"
    )
    cluster.run("sh", "-c", 'printf %s "$0" >>/etc/slurm/slurm.conf', settings, root=True)
    cluster.admin("reconfigure")
    # Until it registers again its state is UNKNOWN, from which it cannot become FUTURE.
    wait("r01n18", lambda: "State=IDLE" in cluster.run("scontrol", "show", "node", "r01n18"))
    cluster.admin("update", "NodeName=r01n10", "State=POWER_DOWN_FORCE")
    cluster.admin("update", "NodeName=r01n18", "State=FUTURE")
    for spelling in ("|IDLE~|", "FUTURE"):
        wait(spelling, lambda word=spelling: word in cluster.run(*SACCTMGR.split()))


@pytest.mark.all_spares
def test_a_real_slurmdbds_history_is_replayed(accounted, tmp_path):
    cluster, saving, *using = accounted, *blocks("admin/planning.md")[1:]
    sacctmgr = "sacctmgr -i add qos low; sacctmgr -i add account a; "
    cluster.run(
        "sh",
        "-ec",
        sacctmgr + "sacctmgr -i add user researcher account=a qos=normal,low",
        root=True,
    )
    cluster.configure("lending: {qos: [low]}")
    big = cluster.start("-N16", "--time=1-12:30", "--nvl-tp=8", "-J", 'a|"b', using="nvl-sbatch")
    borrower = cluster.start("--qos=low", "--nvl-movable", using="nvl-sbatch")
    assert cluster.job(borrower).nodes <= cluster.spares()  # lent by its QOS
    cluster.submit("--hold")
    cluster.lab.fail("r01n03")
    cluster.wait_for_tasks(big, restarts=1)
    cluster.wait_no_fence()
    cluster.lab.repair("r01n03")
    wait("the journal", lambda: "is back" in cluster.run("slurm-nvl", "events", root=True))
    cluster.admin("update", "NodeName=r01n03", "State=DRAIN", "Reason=a|b")
    wait("the events", lambda: "a|b" in cluster.run(*SACCTMGR.split()))

    cluster.run("scancel", big, borrower)
    wait("their ends", lambda: "RUNNING" not in cluster.run("sacct", "-aXD"))
    put_healthy_nodes_away(cluster)
    # 26.05's lab has Python 3.14, whose worker processes import the command's script.
    inside = cluster.run("slurm-nvl", "simulate", "--racks=1", "--days=1", "--policy=slices")
    assert "Most goodput" in inside
    assert [line.partition(" >")[0] for line in saving.splitlines()] == [SACCT, SACCTMGR]
    forms = {
        "jobs.txt": SACCT,
        "steps.txt": "sacct -aDP -o JobID,JobName,Submit,Start,End,AllocNodes,TimelimitRaw",
        "columns.txt": "sacct -aD -o JobID,Submit,Elapsed,NNodes,Timelimit",
        "events.txt": SACCTMGR,
        "event-columns.txt": SACCTMGR.replace("-P", ""),
    }
    for name, command in forms.items():
        (tmp_path / name).write_text(cluster.run(*command.split(), root=True))
    journal = cluster.run("base64", "/var/lib/slurm-nvl/journal.sqlite", root=True)
    (tmp_path / "journal.sqlite").write_bytes(base64.b64decode(journal))

    for name in list(forms)[:3]:
        jobs = read_jobs(tmp_path / name, Config()).jobs
        assert sorted((job.nodes, job.limit) for job in jobs) == [(1, math.inf), (16, 131_400)]
    marked = read_jobs(tmp_path / "jobs.txt", Config()).jobs
    assert {(job.group, job.movable) for job in marked} == {(2, False), (0, True)}
    events, columns = (read_faults(tmp_path / name) for name in list(forms)[3:])
    assert (events == columns, events.nodes) == (True, ["r01n03"])
    assert {note.partition(":")[0] for note in events.notes} >= {
        "left out, as powered down while healthy",
        "left out, as not installed (State=FUTURE)",
    }
    (ours,) = read_faults(tmp_path / "journal.sqlite").outages
    assert ours == pytest.approx(events.outages[0], abs=10)
    (tmp_path / "racks.csv").write_text(cluster.read("/etc/slurm/inventory.csv"))
    assert "2 jobs from a log" in run_here("".join(using), tmp_path)
    assert "<svg" in (tmp_path / "report.html").read_text()
