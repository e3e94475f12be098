"""With no fault, a cluster behaves as stock Slurm does. scripts/benchmark harm has the times."""

import re

import pytest

from harness.cluster import by_rack, names, wait
from harness.story import Story
from slurm_nvl.lab.layout import checks_folder


def fences_made(cluster):
    return cluster.read("/var/log/slurm/slurmctld.log").count("Created reservation=nvl-fence")


def test_a_storm_of_failures_makes_no_fence_and_few_calls(cluster):
    cluster.lab.service("daemon", "stop")  # whose own calls would be counted
    cluster.run("sdiag", "--reset", root=True)
    # Each task is brief, however busy this machine is: the hook goes by the age of its socket.
    brief = "touch -d '1 hour' /var/spool/slurmd/$SLURMD_NODENAME/*_$SLURM_JOB_ID.*"
    tasks = len(cluster.lab.spec.nodes) * 4 // 3
    cluster.submit("-N2", f"--array=1-{tasks}", script=f"#!/bin/sh\n{brief} && exit 1\n")
    wait("the array", lambda: not cluster.run("squeue", "-h"), limit=120)
    counted = r"REQUEST_(?:NODE|RESERVATION)_INFO\w* +\( *\d+\) count:(\d+)"
    calls = sum(map(int, re.findall(counted, cluster.run("sdiag", root=True))))
    assert (fences_made(cluster), calls < tasks) == (0, True), calls
    assert {view.state for view in cluster.jobs().values()} == {"FAILED"}


def test_an_arrays_task_that_ends_at_once_starts_no_python(small):
    small.write("/opt/slurm-nvl/slurm_nvl/job/task_epilog.py", "open('/tmp/python', 'w')")
    # Its first second does not run out, however busy this machine is.
    script = "#!/bin/sh\necho busy\nuntil [ -e go ]; do sleep 0.1; done\n"
    task = small.submit("-N1", "--array=0", script=script) + "_0"
    wait("the script", lambda: small.output(task))
    small.run("sh", "-c", "touch -d '1 hour' /var/spool/slurmd/*/r01n*_*", root=True)
    small.run("touch", "go")
    small.wait_state(task, "COMPLETED")
    assert small.attempt("test", "-e", "/tmp/python").returncode == 1
    small.wait_state(small.submit("-N1", script=script), "COMPLETED")
    assert small.attempt("test", "-e", "/tmp/python").returncode == 0


def test_no_epilog_of_ours_runs_on_the_controller(small):
    """On Slurm 24.11 any such script leaves freed nodes idle until the next backfill."""
    assert not re.search("^EpilogSlurmctld.*nvl", small.admin("show", "config"), re.M)


def test_a_preempted_jobs_nodes_are_not_fenced(small_site):
    site = small_site
    victim = site.start(site.slices(), "--partition=preemptible", "--qos=scavenger", user="bob")
    site.wait_running(site.submit(site.slices(), "--qos=urgent"))
    assert (fences_made(site), site.job(victim).restarts) == (0, 1)


@pytest.mark.parametrize("asked_by", ["job", pytest.param("partition", marks=pytest.mark.thorough)])
@pytest.mark.all_spares
def test_a_job_that_shares_no_rack_runs_and_restarts_in_place(site, asked_by):
    options = ["--exclusive=topo"]
    if asked_by == "partition":
        site.admin("update", "PartitionName=batch", "ExclusiveTopo=YES")
        options = []
    job = site.submit(site.slices(), *options)
    before = site.wait_for_tasks(job, limit=45).nodes
    wait("the other racks' spares", lambda: len(site.spares()) == 4)
    site.lab.fail(min(before))
    after = site.wait_for_tasks(job, restarts=1, limit=30).nodes
    assert (before - after, by_rack(after)) == ({min(before)}, by_rack(before))
    site.run("scancel", job)
    wait("its rack's spare", lambda: len(site.spares()) == 5)


@pytest.mark.all_spares
@pytest.mark.full_racks
def test_a_reservation_of_a_few_cores_takes_neither_spares_nor_fence(small_site):
    site, cores = small_site, "create ReservationName=cores StartTime=now Duration=1-0 Users=root"
    site.lab.service("daemon", "stop")
    site.admin("delete", "ReservationName=nvl-spares")
    site.admin(*cores.split(), "Nodes=r01n[01-18]", "TRESPerNode=cpu=1")
    site.lab.service("daemon", "start")
    assert wait("the spares", site.spares, limit=20) == names("r01n[17-18]")
    assert Story(site, "-c1").fail().kept_racks
    assert fences_made(site) == 1


@pytest.mark.both_releases
def test_a_job_that_fails_while_its_owner_cannot_be_looked_up_leaves_the_controller_working(small):
    """Slurm 24.11's hangs if the job itself runs sbcast then."""
    small.configure("recovery: {fault_grace: 4}")
    job = small.start("-N2")
    small.run("sed", "-i.whole", "/^researcher:/d", "/etc/passwd", root=True)
    small.crash_application(job)
    small.wait_state(job, "FAILED")
    small.run("mv", "/etc/passwd.whole", "/etc/passwd", root=True)
    small.start("-N2")


def test_a_request_that_root_sends_follows_no_link_and_may_be_sent_again(small):
    job = small.start("-N2")
    small.lab.service("watcher", "stop")  # which would take the link away
    planted, plain = (checks_folder(node) / "asked" / f"{job}.1" for node in small.job(job).nodes)
    small.write("/root/precious", "kept")
    small.run("ln", "-s", "/root/precious", str(planted))
    send = f"""if True:
        from slurm_nvl.model.protocol import ProbeRequest
        from slurm_nvl.slurm.own_job import OwnJob
        slurm = OwnJob()
        print(*slurm.nodes_refusing_root(slurm.job("{job}"), ProbeRequest("{job}", 1)))"""
    assert [small.run("python3", "-c", send, root=True) for _ in range(2)] == ["\n", "\n"]
    assert (small.read("/root/precious"), bool(small.read(str(plain)))) == ("kept", True)
