"""--nvl-keep on the production site, where each node has its own memory and address."""

import time

import pytest

from harness.cluster import wait
from harness.kept import SCRIPT, KeptJob, kept_folders, on_node

SAVE_EVERY = 10


def restarted(job, before, index, most_lost=2 * SAVE_EVERY):
    after = job.start(index)
    assert after.from_kept, job.cluster.output(job.id)
    assert job.last_step(before) - after.step <= most_lost
    return after


def wait_until_clean(site, job):
    wait("the folders to go", lambda: not kept_folders(site))
    assert not job.record()


def test_folders_follow_their_ranks_through_requeues_and_go_at_the_end(site):
    script = SCRIPT.replace("\n", "\n#NVL --nvl-keep=/dev/shm/new\n", 1)
    options = {"under": "", "script": script, "using": "sbatch", "patience": 3}
    segment = len(site.rack("r01")) // 2 + 1  # so two do not fit in one rack
    job = KeptJob(site, f"--segment={segment}", nodes=2 * segment, paced=True, **options)
    first = job.start(0)
    assert not first.from_kept and first.path.startswith("/dev/shm/new/")
    job.wait_for_a_copy(first)
    assert all(own[:3] != copy[:3] for own, copy in job.record()["generations"][0]["holders"])
    assert "newest safe copy of its kept folder is" in site.why(job.id)

    wait("more work than a fault may lose", lambda: job.last_step(first) > 4 * SAVE_EVERY)
    first_run = time.time() - first.at
    site.lab.fail(first.nodes[1], "xid")
    second = restarted(job, first, 1)
    assert second.nodes[1] == first.nodes[2], "the survivors have other ranks"
    assert "each rank has its kept folder back" in site.output(job.id)
    wait("the failed node's folder to go", lambda: first.nodes[1] not in kept_folders(site))

    def work_redone():
        (row,) = [each for each in site.report()["jobs"] if each["job"] == job.id]
        return row["lost_by_class"].get("work_redone", 0)

    wait("the report to count from the kept save", lambda: work_redone() < first_run - 1)

    job.wait_for_a_copy(second)
    site.wait_for_roll_call()
    job.flag("slow-3")
    wait("a save to be half done", lambda: site.read(f"{job.folder}/saving"))
    job.flag("slow-3", on=False)
    site.lab.fail(second.nodes[3], "crash")
    restarted(job, second, 2, SAVE_EVERY)
    job.finish()
    wait_until_clean(site, job)


@pytest.mark.parametrize("srun", ["srun", "nvl-srun"])
def test_a_standby_gets_its_ranks_folder_and_a_save_that_one_rank_missed_is_not_kept(
    small_site, srun
):
    site = small_site
    flags = ("--nvl-standby=2", "--signal=USR1")
    job = KeptJob(site, *flags, nodes=4, srun=srun, paced=True, heed_every=SAVE_EVERY)
    first = job.start(0)
    wait("three saves", lambda: job.last_step(first) > 3 * SAVE_EVERY)
    job.flag("hang-2")
    ahead = f"ls {first.path}"
    wait(
        "the others to have replaced the only file that rank 2 has",
        lambda: (
            "step" in (own := on_node(site, first.nodes[0], ahead))
            and own > on_node(site, first.nodes[2], ahead)
        ),
    )
    site.wait_for_a_pass()
    job.flag("hang-2", on=False)
    site.lab.fail(first.nodes[0], "xid")
    second = restarted(job, first, 1, SAVE_EVERY)
    assert first.nodes[0] not in second.nodes

    job.wait_for_a_copy(second)
    job.restart("--without", second.nodes[1])
    restarted(job, second, 2, most_lost=0)  # it saved at its signal, just after a usual save
    assert site.job(job.id).restarts == 0
    job.finish()
    wait_until_clean(site, job)


def test_a_job_that_moves_to_other_nodes_takes_its_last_save_along(small_site):
    site = small_site
    job = KeptJob(site, "--signal=USR1", nodes=3, under="/scratch", save_every=10**6)
    first = job.start(0)
    wait("a few steps", lambda: job.last_step(first) > 3)
    site.admin("update", f"NodeName={','.join(first.nodes)}", "State=DRAIN", "Reason=firmware")
    job.restart()
    second = restarted(job, first, 1, most_lost=0)
    assert set(first.nodes).isdisjoint(second.nodes)
    wait("the old folders to go", lambda: kept_folders(site) == set(second.nodes))

    site.run("scontrol", "requeuehold", job.id)
    site.wait_state(job.id, "PENDING")
    assert kept_folders(site) == set(second.nodes)
    site.run("scancel", job.id)
    wait_until_clean(site, job)


def test_every_folder_is_empty_if_a_rank_has_no_sound_copy_or_the_files_bring_no_progress(
    small_site,
):
    site = small_site
    job = KeptJob(site, "--nvl-standby=2", nodes=3, share_every=15)
    first = job.start(0)
    wait("a shared checkpoint", lambda: job.last_step(first) > 15)
    job.wait_for_a_copy(first)
    job.flag("hang-0")
    wait("the job to hang", lambda: job.last_step(first) % SAVE_EVERY == 0)
    site.wait_for_a_pass()
    job.flag("hang-0", on=False)
    flip = f"for f in {first.path}/../blobs/*.1.*; do "
    flip += "printf x | dd of=$f seek=99 bs=1 conv=notrunc; done"
    for holder in job.record()["generations"][0]["holders"][1]:
        on_node(site, holder, flip)
    site.lab.fail(first.nodes[2], "xid")
    second = job.start(1)
    assert not second.from_kept and second.step >= 15
    assert "no sound copy of rank 1's files" in site.output(job.id)
    assert "no sound copy of rank 1's files" in site.why(job.id)

    job.wait_for_a_copy(second)
    job.flag("poison")
    site.configure("stalls: {restart_gap: 0}")
    job.restart()
    assert job.start(2).from_kept
    job.restart()
    assert not job.start(3).from_kept
    assert "the job saved nothing new" in site.output(job.id)
    job.finish()


def test_no_other_user_gets_at_the_files_and_a_full_disk_stops_only_the_copies(small_site):
    site = small_site
    for node in ("r01n01", "r01n02"):
        on_node(site, node, "mount -o remount,size=16M /scratch; mkdir -m 777 /dev/shm/open")
    job = KeptJob(site, "-w", "r01n[01-02]", nodes=2, under="/scratch", bytes=2**21)
    first = job.start(0)
    job.wait_for_a_copy(first)
    assert "denied" in on_node(site, "r01n01", f"ls {first.path} 2>&1; true", user="bob")
    record = f"/home/researcher/.slurm-nvl-{job.id}.keep.json"
    assert site.run("stat", "--format=%a", record).strip() == "600"

    # A keeper can give way only at its next look, so the disk shrinks between two saves.
    job.flag("pause-1")
    wait("the job to pause", lambda: site.read(f"{job.folder}/paused"))
    # Room for the job's old and new file, and no more. Linux refuses a size under what is in use.
    on_node(site, "r01n02", "until mount -o remount,size=5M /scratch; do sleep 0.1; done")
    wait("the owner to be told", lambda: "no room for copies" in site.output(job.id))
    told_at = job.last_step(first)
    job.flag("pause-1", on=False)
    wait("more saves", lambda: job.last_step(first) > told_at + 3 * SAVE_EVERY)
    assert "no room for copies" in site.why(job.id)
    job.finish()

    script = '#!/bin/sh\necho "[$SLURM_NVL_KEEP]"\n'
    flags = ("-w", "r01n[01-02]", "--nvl-keep=/dev/shm/open")
    exposed = site.submit(*flags, script=script, using="nvl-sbatch")
    site.wait_state(exposed, "COMPLETED")
    assert "other users can replace what is in /dev/shm/open" in site.output(exposed)
    assert "[]" in site.output(exposed)
