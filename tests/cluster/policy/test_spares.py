"""With all spares held: lending, full racks and the site's own reservations."""

import pytest

from harness.cluster import by_rack, wait
from harness.story import Story
from slurm_nvl.model.hostlist import fold

pytestmark = pytest.mark.all_spares


def borrow(cluster, *options):
    return cluster.submit("--nvl-borrow", *options, using="nvl-sbatch")


def busy(cluster):
    return {node for job in cluster.jobs().values() if job.state == "RUNNING" for node in job.nodes}


def only_in(cluster, rack):
    return f"--exclude={fold(set(cluster.lab.spec.nodes).difference(cluster.rack(rack)))}"


def reserve(cluster, name, nodes, start="now"):
    fields = [f"ReservationName={name}", f"Nodes={nodes}", f"StartTime={start}", "Duration=600"]
    cluster.admin("create", "reservation", *fields, "Users=root")


def test_ordinary_jobs_never_get_the_spares(cluster):
    spares = cluster.spares()
    assert by_rack(spares) == {"r01": 2, "r02": 2, "r03": 2}
    cluster.submit("-N1", f"--array=1-{len(cluster.lab.spec.nodes)}")
    wait("the cluster to fill", lambda: len(busy(cluster)) >= 3 * cluster.slice)
    wait("the rest to queue", lambda: "Resources" in {j.reason for j in cluster.jobs().values()})
    assert busy(cluster).isdisjoint(spares)
    assert cluster.spares() == spares


def test_spares_follow_failures_and_repairs(cluster):
    def expect(count):
        wait(f"{count} spares", lambda: by_rack(cluster.spares()).get("r01", 0) == count)

    *_, last_but_one, last = cluster.rack("r01")
    cluster.lab.fail(last)
    wait("the drain", cluster.drained)
    expect(1)
    job = cluster.start(cluster.slices(), only_in(cluster, "r01"))
    assert by_rack(cluster.job(job).nodes) == {"r01": cluster.slice}
    cluster.lab.fail(last_but_one)
    expect(0)
    for count, node in enumerate([last, last_but_one], 1):
        cluster.lab.repair(node)
        expect(count)
    assert (cluster.job(job).restarts, cluster.drained()) == (0, set())


def test_the_last_spare_can_go_and_come_back(cluster):
    cluster.admin("update", f"NodeName={','.join(cluster.spares())}", "State=DRAIN", "Reason=x")
    wait("the reservation to go", lambda: not cluster.reservations())
    cluster.lab.repair(spare := cluster.rack("r02")[-2])
    wait("it to come back", lambda: cluster.spares() == {spare})


def test_borrowers_fill_every_node_and_give_way_at_once(cluster):
    spares = cluster.spares()
    story = Story(cluster)
    story.add_rival()
    cluster.admin("hold", story.rival)  # or it would keep the free rack for itself
    borrow(cluster, "-N1", f"--array=1-{cluster.slice + 8}")
    wait("every node to be busy", lambda: len(busy(cluster)) == len(cluster.lab.spec.nodes))
    cluster.admin("release", story.rival)
    lent = {min(job.nodes): name for name, job in cluster.jobs().items() if job.nodes & spares}
    assert lent.keys() == spares

    outcome = story.fail()

    assert outcome.kept_racks
    (taken,) = outcome.after - outcome.before
    jobs = cluster.jobs()
    assert (jobs[lent[taken]].state, jobs[lent[taken]].restarts) == ("PENDING", 1)
    assert all(jobs[job].state == "RUNNING" for node, job in lent.items() if node != taken)
    assert len(busy(cluster)) == len(cluster.lab.spec.nodes) - 1


def test_borrower_that_ignores_sigterm_is_ended_after_killwait(cluster):
    story = Story(cluster)
    cluster.start(cluster.slices())
    stubborn = "#!/bin/bash\ntrap '' TERM\nsrun bash -c \"trap '' TERM; exec sleep infinity\"\n"
    array = cluster.submit(
        "--nvl-borrow", "-N2", "--array=1-3", script=stubborn, using="nvl-sbatch"
    )
    for task in (1, 2, 3):
        cluster.wait_for_tasks(f"{array}_{task}")
    cluster.add_to_slurm_conf("KillWait=3")
    assert story.fail().kept_racks
    assert sorted(cluster.job(f"{array}_{task}").restarts for task in (1, 2, 3)) == [0, 0, 1]


def test_a_partition_can_be_named_for_borrowers(cluster):
    cluster.add_to_slurm_conf("PartitionName=scavenge Nodes=ALL OverSubscribe=EXCLUSIVE")
    cluster.configure("lending: {partitions: [scavenge]}")
    cluster.start(cluster.slices(3))
    job = cluster.start("-N2", "-p", "scavenge")
    assert cluster.job(job).nodes <= cluster.spares()
    wait("it to leave the reservation", lambda: not cluster.job(job).reservation)


def test_borrower_too_large_for_the_spares_uses_ordinary_nodes(cluster):
    job = borrow(cluster, "-N8")
    assert cluster.wait_running(job).nodes.isdisjoint(cluster.spares())


def test_full_rack_job_runs_and_the_spares_come_back(cluster):
    size = cluster.lab.spec.rack_size
    job = cluster.start(f"-N{2 * size}", "--nvl-full-rack", using="nvl-sbatch")
    assert list(by_rack(cluster.job(job).nodes).values()) == [size, size]
    before = cluster.job(job).nodes
    cluster.lab.fail(min(before))
    after = cluster.wait_running(job, restarts=1).nodes
    assert (list(by_rack(after).values()), len(after & before)) == ([size, size], size)
    cluster.lab.repair(min(before))
    cluster.run("scancel", job)
    wait("the spares", lambda: by_rack(cluster.spares()) == {"r01": 2, "r02": 2, "r03": 2})


def test_full_rack_job_gets_its_turn_in_a_busy_cluster(cluster):
    for _ in range(3):
        cluster.start(cluster.slices())
    size = cluster.lab.spec.rack_size
    job = cluster.submit(f"-N{size}", "--nvl-full-rack", using="nvl-sbatch")
    cluster.admin("update", f"JobId={job}", "Priority=1000")
    later = cluster.submit(cluster.slices())
    wait("a rack to open", lambda: len(cluster.spares()) == 4)
    (opened,) = {"r01", "r02", "r03"} - by_rack(cluster.spares()).keys()
    inside = [name for name, view in cluster.jobs().items() if opened in by_rack(view.nodes)]
    cluster.run("scancel", *inside)
    assert by_rack(cluster.wait_running(job).nodes) == {opened: size}
    assert cluster.job(later).state == "PENDING"


def test_site_reservations_are_respected_and_never_touched(cluster):
    *used, promised, spare = cluster.rack("r02")
    # A name like ours does not make it ours.
    reserve(cluster, "nvl-fence-999", fold(cluster.rack("r01")[-2:]))
    reserve(cluster, "tomorrow", promised, start="now+1day")
    before = [cluster.admin("show", "reservation", name) for name in ("nvl-fence-999", "tomorrow")]
    wait("the spares to move aside", lambda: "r01" not in by_rack(cluster.spares()))
    job = cluster.start(cluster.slices(), only_in(cluster, "r02"))
    cluster.lab.fail("r02n01")
    assert cluster.wait_running(job, restarts=1).nodes == {*used[1:], spare}
    assert [
        cluster.admin("show", "reservation", n) for n in ("nvl-fence-999", "tomorrow")
    ] == before
