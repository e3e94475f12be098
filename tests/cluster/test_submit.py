"""Requests, as a real controller places them."""

from drills.cluster import by_rack, wait

PLACEMENTS = [
    ("sbatch -N32", 16, 32),
    ("sbatch -N24", 8, 24),
    ("sbatch -N20", 4, 20),
    ("sbatch -N6", 6, 6),
    ("sbatch -N32 --segment=8", 8, 32),
    ("sbatch --gpus=128", 16, 32),
    ("sbatch -n128 --gpus-per-task=1", 16, 32),
    ("sbatch -n128 --ntasks-per-node=4", 16, 32),
    ("nvl-sbatch -N24 --nvl-tp 8", 12, 24),
    ("nvl-sbatch -N18 --nvl-tp 8", 6, 18),
    ("nvl-sbatch --gpus=96 --nvl-ep 32", 8, 24),
    ("nvl-sbatch -N16-40", 16, 32),
]


def test_jobs_land_in_whole_segments(cluster):
    # With every rack cut down, Slurm's own packing would split these jobs unevenly.
    cluster.admin("update", "NodeName=r01n[01-05]", "State=DRAIN", "Reason=cabling")
    for request, segment, size in PLACEMENTS:
        program, *options = request.split()
        job = cluster.submit(*options, using=program)
        view = cluster.wait_for_tasks(job)
        counts = by_rack(view.nodes).values()
        assert (sum(counts), {count % segment for count in counts}) == (size, {0}), request
        assert view.comment == f"nvl:segment={segment}"
        assert "Extra=" not in cluster.admin("show", "job", job)
        cluster.run("scancel", job)
        cluster.wait_state(job, "CANCELLED")


def test_refusals_and_notices_reach_the_user(cluster):
    for program in ("sbatch", "nvl-sbatch"):
        refused = cluster.attempt(program, "-N17", "--wrap=true")
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "use -N16" in refused.stderr
        odd = cluster.attempt(program, "--parsable", "-H", "-N19", "--wrap=true")
        assert odd.stdout.strip().isdigit()
        assert odd.stderr.count("-N16 or -N20") == 1
    untouched = cluster.submit("--nvl-off", "-H", "-N17", "--extra=mine", using="nvl-sbatch")
    assert "Extra=mine\n" in cluster.admin("show", "job", untouched)
    assert "nvl" not in cluster.job(untouched).comment


def test_srun_is_segmented_and_its_steps_are_not(cluster):
    hosts = cluster.run("srun", "-N24", "hostname").split()
    assert sorted(by_rack(hosts).values()) in ([8, 16], [8, 8, 8])
    assert len(cluster.run("salloc", "-N32", "srun", "-N17", "hostname").split()) == 17


def test_users_cannot_help_themselves_to_the_spares(cluster):
    job = cluster.submit("-H", "-N2")
    assert cluster.attempt(
        "scontrol", "update", f"JobId={job}", "Reservation=nvl-spares"
    ).returncode
    assert cluster.attempt("srun", "--reservation=nvl-spares", "true").returncode
    asked = cluster.submit("-H", "--reservation=nvl-spares")
    assert (cluster.job(asked).reservation, cluster.job(asked).comment) == ("", "nvl:borrow")
    assert cluster.attempt("scontrol", "update", f"JobId={asked}", "Requeue=0").returncode


def test_site_with_its_own_plugin_and_partitions(cluster):
    plugin = "function slurm_job_submit(job) job.comment = 'seen' return 0 end\n"
    cluster.write("/etc/slurm/job_submit.lua", plugin + "function slurm_job_modify() return 0 end")
    cluster.configure("partitions: [gpu]\ndefault_partition: gpu\nsubmit: {allow_full_rack: no}")
    cluster.add_to_slurm_conf("PartitionName=other Nodes=ALL")
    assert "keeps spares" in cluster.attempt("sbatch", "-N36", "--segment=18", "--wrap=true").stderr
    assert "nvl" not in cluster.job(cluster.submit("-H", "-N17", "-p", "other")).comment
    job = cluster.start("-N32")
    assert "Comment=seen" in cluster.admin("show", "job", job)
    cluster.crash_application(job)
    wait("the hooks to know the partition", cluster.fences)
