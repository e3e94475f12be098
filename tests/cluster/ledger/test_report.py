"""The report from real accounting, and the site's own test of a node."""

import json

import pytest

from harness.cluster import wait
from harness.standby import StandbyJob
from harness.story import Story

TEST = "#!/bin/sh\nwhile [ -e /tmp/slow ]; do sleep 1; done\n[ ! -e /tmp/bad-$1 ]\n"


def report(lab, *options, **who):
    return json.loads(lab.run("slurm-nvl", "report", "--json", *options, **who))


def test_an_administrator_gets_every_incident_and_a_user_their_own(small_site):
    lab = small_site
    others, swapped = lab.start("-N1", user="alice"), StandbyJob(lab, nodes=2)
    story = Story(lab, nodes=4)
    lab.wait_for_age(story.job, 2)
    victim = story.fail(1).victim
    lab.lab.fail(swapped.first[1])
    swapped.wait_until_without(swapped.first[1])
    lab.wait_no_fence()
    swapped.finish()
    lab.run("scancel", story.job, others, root=True)
    states = ("sacct", "-aXn", "--format=State")
    wait("the accounting", lambda: lab.run(*states, root=True).count("CANCELLED") == 2)

    whole, own = report(lab, root=True), report(lab)

    for record, cause in ((whole, "Xid 79"), (own, "not in accounting")):
        found = [(i["job"], i["nodes"], i["cause"], i["outcome"]) for i in record["incidents"]]
        assert found == [
            (story.job, [victim], cause, "restarted"),
            (swapped.id, swapped.first[1:], cause, "swapped"),
        ]
    assert {job["job"] for job in whole["jobs"]} - {job["job"] for job in own["jobs"]} == {others}
    (time,) = report(lab, "--job", story.job, root=True)["jobs"]
    elapsed = lab.run("sacct", "-XDn", f"--jobs={story.job}", "--format=ElapsedRaw").split()
    assert time["productive"] + time["lost"] == pytest.approx(sum(map(int, elapsed)))
    assert "work redone" in lab.run("slurm-nvl", "report", "--html", "page.html")


def test_with_no_slurmdbd_the_journal_serves_and_a_lemon_is_a_spare_and_a_standby(small):
    for _ in range(3):
        small.lab.fail("r01n01")
        wait("the drain", small.drained)
        small.wait_for_a_pass()  # a drain that no snapshot has shown starts no probation
        small.lab.repair("r01n01")
        wait("its return", lambda: "r01n01" in small.spares())
    story = Story(small)
    story.fail()
    small.wait_no_fence()
    record = report(small, root=True)
    assert [lemon["node"] for lemon in record["lemons"]] == ["r01n01"]
    assert ([i["outcome"] for i in record["incidents"]], record["jobs"]) == (["restarted"], [])
    assert "r01n01" not in small.job(story.job).nodes
    assert "as root on the controller" in small.attempt("slurm-nvl", "report").stderr

    script = "#!/bin/bash\nnvl-srun printenv SLURMD_NODENAME\n"
    job = small.submit(small.slices(), "--nvl-standby=1", script=script, using="nvl-sbatch")
    wait("its mark", lambda: "shun=r01n01" in small.job(job).comment)
    small.wait_for_age(
        story.job, int(small.run("date", "+%s")) - int(small.field(story.job, "StartTime")) + 2
    )
    small.run("scancel", story.job)
    small.wait_state(job, "COMPLETED")
    assert "r01n01" in small.job(job).nodes and "r01n01" not in small.output(job).split()


def with_a_test(lab, more=""):
    lab.write("/usr/local/bin/prove", TEST, "755")
    lab.run("sacctmgr", "-i", "add", "user", "slurm", "Account=research", root=True)
    returns = "returns: {wait: 0, clean_checks: 1, backoff: 1}\ndaemon: {idle_interval: 2}"
    lab.configure(f"tests: {{command: 'prove {{node}}', {more}}}\n{returns}")
    lab.add_to_slurm_conf()  # for the plugin's new copy


@pytest.mark.all_spares
def test_a_node_that_fails_its_test_stays_out_until_it_passes(small_site):
    lab, node = small_site, "r01n03"
    with_a_test(lab, "interval: 0")
    lab.write(f"/tmp/bad-{node}", "")
    lab.lab.fail(node)
    wait("the drain", lab.drained)
    holder = lab.start(lab.slices())
    rival = lab.submit("-N1")

    def mend():
        lab.lab.repair(node, resume=False)
        lab.run("slurm-nvl", "health", "check", "--report", "--node", node, root=True)

    mend()
    wait("its second drain", lambda: lab.reason(node) == "nvl: failed the site's test")
    assert lab.job(rival).state == "PENDING"
    lab.run("rm", f"/tmp/bad-{node}", root=True)
    mend()
    wait("a pass", lambda: [v for v in lab.jobs().values() if v.state == "COMPLETED"])
    assert (lab.drained(), node in lab.spares(), lab.job(holder).restarts) == (set(), True, 0)


def test_a_recovery_evicts_a_test(small_site):
    lab = small_site
    story = Story(lab)
    lab.write("/tmp/slow", "")
    with_a_test(lab, "nodes: 2")
    test = wait("a test", lambda: [j for j, v in lab.jobs().items() if v.nodes == lab.spares()])[0]
    assert story.fail().kept_racks
    assert lab.job(test).state == "CANCELLED" and len(lab.drained()) == 1
