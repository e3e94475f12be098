"""Every way of submitting, on a real controller."""

import re

import pytest

from examples import REQUESTS
from harness.cluster import by_rack, cluster as boot, wait
from slurm_nvl.lab.layout import Spec
from slurm_nvl.lab.roots import SUITES

pytestmark = pytest.mark.full_racks

REFUSED = "refused"
# Slurm's options, hints, and the nodes and segment that the job must get.
ROWS = [
    ("-N1", "", 1, None),
    ("-N6", "", 6, 6),
    ("-N16", "", 16, 16),
    ("-N32", "", 32, 16),
    ("-N48", "", 48, 16),
    ("-N24", "", 24, 8),
    ("-N20", "", 20, 4),
    ("-N36", "", 36, 12),
    ("-N72", "", 72, 8),
    ("-N27", "", 27, 9),
    ("-N24", "ep=32", 24, 8),
    ("-N24", "tp=8", 24, 12),
    ("-N32", "tp=2 ep=32", 32, 16),
    ("-N32", "tp=2 etp=1 ep=64", 32, 16),
    ("-N36", "full-rack=1", 36, 18),
    ("--gpus=128", "", 32, 16),
    ("-n128 --gpus-per-task=1", "", 32, 16),
    ("-N17", "", 17, 17),
    ("-N18", "", 18, 18),
    ("-N22", "", 22, 2),
    ("-N24 --segment=0", "", 24, 8),
    ("-N18", "tp=8", 18, 6),
    ("-N19", "", 19, None),
    ("-N37", "", 37, None),
    ("-N20", "ep=32", REFUSED, "-N16 or -N24"),
    ("-N32", "ep=128", REFUSED, "--nvl-off"),
    ("-N32", "ep=128 off=1", 32, None),
    ("-N32 --segment=8", "", 32, 8),
    ("-N20 --segment=16", "", REFUSED, "divi"),  # 26.05's sbatch says so before any plugin can
    ("-N36 --segment=18", "", 36, 18),
    ("-N24 --segment=12", "ep=32", REFUSED, "multiple of 8"),
    ("-N16-20", "", 16, 16),
    ("-N32 -n24", "", 24, 8),
    ("-N4 -n1", "", 1, None),
    ("-n96 --ntasks-per-node=4 -x r01n01", "", 24, 8),
]
NOTICED = ["-N17", "-N18", "-N22", "-N19", "-N36", "-N37", "-N72", "-N36 --segment=18", "-N16-20"]


def through(entry_point, cluster, options, hints):
    hints = [hint.split("=") for hint in hints.split()]
    flags = [f"--nvl-{name}={value}" for name, value in hints]
    lines = [f"#NVL {flag}\n" for flag in flags] if entry_point == "lines" else []
    cluster.write("/tmp/job.sh", "".join(["#!/bin/sh\n", *lines, "true\n"]))
    variables = [f"NVL_{name.upper().replace('-', '_')}={value}" for name, value in hints]
    command = {
        "wrapper": ["nvl-sbatch", *flags],
        "lines": ["sbatch"],
        "variables": ["env", *variables, "sbatch", "--export=NIL"],
    }[entry_point]
    return cluster.attempt(*command, "--parsable", *options.split(), "/tmp/job.sh")


@pytest.mark.parametrize(
    "entry_point",
    [
        "wrapper",
        pytest.param("lines", marks=pytest.mark.thorough),
        pytest.param("variables", marks=pytest.mark.thorough),
    ],
)
def test_every_row_of_the_rule(release, entry_point):
    with boot(Spec(5, release)) as cluster:
        # Beside a spare, Slurm's own packing could give 16s by luck.
        cluster.lab.service("daemon", "stop")
        for row in ROWS:
            options, hints, size, segment = row
            done = through(entry_point, cluster, options, hints)
            if size == REFUSED:
                assert (done.returncode, done.stdout, segment in done.stderr) == (1, "", True), row
                continue
            assert done.returncode == 0, (row, done.stderr)
            assert len(re.findall("(?:slurm-nvl|nvl-sbatch): ", done.stderr)) == (
                options in NOTICED and not hints
            )
            cluster.wait_state(job := done.stdout.strip(), "COMPLETED")
            view = cluster.job(job)
            assert len(view.nodes) == size, row
            assert {count % (segment or 1) for count in by_rack(view.nodes).values()} == {0}, row
            assert re.findall(r"segment=(\d+)", view.comment) == [str(segment)] * bool(segment), row
            assert "Extra=" not in cluster.admin("show", "job", job)


@pytest.mark.all_spares
def test_a_job_of_one_whole_rack_starts_on_the_spares(small):
    small.write(
        "/tmp/own.conf", small.read("/etc/slurm/slurm.conf").replace("CliFilterPlugins=lua", "")
    )
    for *command, size in (
        ("sbatch", 18),
        ("nvl-sbatch", 17),
        ("env", "SLURM_CONF=/tmp/own.conf", "sbatch", 18),  # job_submit.lua alone
    ):
        wait("the spares", lambda: len(small.spares()) == 2)
        done = small.attempt(*command, "--parsable", f"-N{size}", "--wrap=sleep 1000")
        assert (done.returncode, done.stderr.count("has no spare")) == (0, 1), done.stderr
        view = small.wait_running(job := done.stdout.strip())
        assert by_rack(view.nodes) == {"r01": size}
        assert view.comment == f"nvl:segment={size},full-rack"
        small.run("scancel", job)
    small.configure("submit: {one_rack: refuse}")
    for program in ("sbatch", "nvl-sbatch"):
        assert "too few spares" in small.attempt(program, "-N18", "--wrap=true").stderr


def test_explain_and_slurm_reject_the_same_requests(shared, release):
    script = """set -f; while read -r options; do
        nvl-sbatch --nvl-explain $options --wrap=true >&2; explained=$?
        nvl-sbatch --begin=now+1day $options --wrap=true >&2; echo $explained $?
    done"""
    requests = "".join(f"{options}\n" for options, _ in REQUESTS)
    statuses = shared.run("sh", "-c", script, stdin=requests).splitlines()
    wrong = []
    for (options, rejected_by), line in zip(REQUESTS, statuses, strict=True):
        explained, submitted = (status != "0" for status in line.split())
        expected = release in rejected_by if release in SUITES else submitted
        if not explained == submitted == expected:
            wrong.append(f"{options}: {line}")
    assert not wrong, "\n".join(wrong)
    job = shared.submit("-N16-48", using="nvl-sbatch")
    assert len(shared.wait_running(job).nodes) == 48


def test_every_way_of_counting_gpus_runs_in_segments(shared):
    script = "#!/bin/sh\nsrun sh -c 'echo \"$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES\"'"
    for options, tasks, gpus_each in [
        ("--gpus=128 -n32", 32, 4),
        ("--gpus=128 --segment=16 --ntasks-per-node=1", 32, 4),
        ("-N32 --ntasks-per-node=4 --gpus-per-task=1", 128, 1),
        ("-n64 --gpus-per-task=2 -c2", 64, 2),
        ("-n126 --gpus-per-task=1", 126, 1),
        ("-n127 --gpus-per-task=1", 127, 1),
        ("-N32 --gpus-per-task=1", 32, 1),
        ("-n128 --ntasks-per-gpu=1", 128, 1),
    ]:
        job = shared.submit(*options.split(), script=script)
        shared.wait_state(job, "COMPLETED")
        assert list(by_rack(shared.job(job).nodes).values()) == [16, 16], options
        lines = [line.split() for line in shared.run("cat", f"slurm-{job}.out").splitlines()]
        seen = [(line[0], gpu) for line in lines for gpu in line[-1].split(",")]
        assert (len(lines), len(seen)) == (tasks, tasks * gpus_each), (options, lines[:3])


@pytest.mark.both_releases
def test_hints_on_standard_input_are_honoured_or_refused(shared, release):
    script = "#!/bin/sh\n#SBATCH -N24\n#NVL --nvl-tp=8\ntrue\n"
    plain = shared.attempt("sbatch", "--parsable", "-H", stdin=script)
    if release < "25.11":
        assert (plain.returncode, "submit it with nvl-sbatch" in plain.stderr) == (1, True)
    else:
        assert "segment=12" in shared.job(plain.stdout.strip()).comment
    job = shared.submit(script=script, using="nvl-sbatch")
    shared.wait_state(job, "COMPLETED")
    assert list(by_rack(shared.job(job).nodes).values()) == [12, 12]


@pytest.mark.parametrize("program", ["sbatch", "nvl-sbatch"])
def test_misspelled_hints_are_never_silent(shared, program):
    shared.write("/tmp/job.sh", "#!/bin/sh\n#NVL --nvl-pe=32\ntrue\n")
    line = shared.attempt(program, "-N24", "/tmp/job.sh")
    assert (line.returncode != 0, "'--nvl-pe' is not a hint" in line.stderr) == (True, True)
    variable = shared.attempt("env", "NVL_PE=32", program, "-N24", "--wrap=true")
    assert (variable.returncode, variable.stderr.count("'NVL_PE' is not a hint")) == (0, 1)


@pytest.mark.parametrize("program", ["sbatch", "nvl-sbatch"])
def test_each_component_gets_its_own_segments(cluster, program):
    cluster.add_to_slurm_conf("SchedulerParameters=batch_sched_delay=1,bf_interval=2")
    parts = [
        "#SBATCH -N1 --extra=mine\n",
        "#SBATCH -N24\n#NVL --nvl-tp=8\n",
        "#SBATCH -N1\n",
        "#SBATCH -N8\n",
    ]
    cluster.write("/tmp/job.sh", "#!/bin/sh\n" + "#SBATCH hetjob\n".join(parts) + "sleep 1000\n")
    job = cluster.run(program, "--parsable", "/tmp/job.sh").strip()
    views = [cluster.wait_running(f"{job}+{part}") for part in range(4)]
    assert [list(by_rack(view.nodes).values()) for view in views] == [[1], [12, 12], [1], [8]]
    assert [view.comment for view in views[1::2]] == ["nvl:segment=12,group=8", "nvl:segment=8"]
    assert re.findall("Extra=(.*?) *$", cluster.admin("show", "job", job), re.M) == ["mine"] * 4


def test_allocations_are_segmented_and_their_steps_are_not(shared):
    def split(*command):
        return sorted(by_rack(shared.run(*command, "hostname").split()).values())

    assert split("srun", "-N24") in ([8, 16], [8, 8, 8])
    assert split("env", "NVL_TP=8", "srun", "-N24") == [12, 12]
    assert split("nvl-srun", "--nvl-tp=8", "-N24") == [12, 12]
    assert split("env", "NVL_TP=8", "salloc", "-N24", "srun") == [12, 12]
    assert split("nvl-salloc", "--nvl-tp=8", "--gpus=96", "srun") == [12, 12]
    assert sum(split("salloc", "-N32", "srun", "-N17")) == 17
    assert sum(split("salloc", "-N32", "nvl-srun", "-N17")) == 17


@pytest.mark.both_releases
def test_job_that_bypasses_the_filter(cluster, release):
    conf = cluster.read("/etc/slurm/slurm.conf").replace("CliFilterPlugins=lua", "")
    cluster.write("/tmp/own.conf", conf)
    done = cluster.attempt("env", "SLURM_CONF=/tmp/own.conf", "sbatch", "-H", "-N24", "--wrap=true")
    logged = "went through unsegmented" in cluster.read("/var/log/slurm/slurmctld.log")
    reported = (
        logged,
        "add --segment=8" in done.stderr,
        "segment=8" not in cluster.job("1").comment,
    )
    assert (done.returncode, *reported) == (0, *[release < "25.11"] * 3)


def test_size_update_is_guarded(shared):
    def resize(job, nodes):
        return shared.attempt("scontrol", "update", f"JobId={job}", f"NumNodes={nodes}")

    job = shared.submit("-H", "-N32")
    assert "do not suit" in resize(job, 24).stderr
    assert resize(shared.submit("-H", "-N1"), 32).returncode
    assert resize(job, 48).returncode == 0
    shared.run("scontrol", "release", job)
    nodes = sorted(shared.wait_for_tasks(job).nodes)
    assert list(by_rack(nodes).values()) == [16, 16, 16]
    assert resize(job, 20).returncode
    assert shared.attempt(
        "scontrol", "update", f"JobId={job}", f"NodeList={','.join(nodes[:20])}"
    ).returncode
    assert len(shared.job(job).nodes) == 48


@pytest.mark.parametrize("program", ["sbatch", "nvl-sbatch"])
def test_modes_by_partition(cluster, program):
    cluster.configure("submit: {mode: advise, partition_modes: {gpu: enforce, free: 'off'}}")
    cluster.add_to_slurm_conf("PartitionName=trial Nodes=ALL", "PartitionName=free Nodes=ALL")

    def submit(*options):
        done = cluster.attempt(program, "--parsable", "-H", "--wrap=true", *options)
        comment = cluster.job(done.stdout.strip()).comment
        return re.findall("advice: .{22}", done.stderr), "segment=8" in comment

    assert submit("-N24") == submit("-N24", "-p", "free,gpu") == ([], True)
    assert submit("-N17", "-p", "free") == submit("-N24", "-p", "free") == ([], False)
    assert submit("-N24", "-p", "trial") == (["advice: this job would get --s"], False)
    assert submit("-N17", "-p", "trial") == (["advice: this job would get --s"], False)
    advised = cluster.attempt("env", "NVL_EP=32", program, "-HN20", "-ptrial", "--wrap=true")
    assert (advised.returncode, "this job would be refused" in advised.stderr) == (0, True)


def test_users_cannot_help_themselves_to_the_spares(shared):
    job = shared.submit("-H", "-N2")
    assert shared.attempt("scontrol", "update", f"JobId={job}", "Reservation=nvl-spares").returncode
    assert shared.attempt("srun", "--reservation=nvl-spares", "true").returncode
    asked = shared.submit("-H", "--reservation=nvl-spares")
    assert (shared.job(asked).reservation, shared.job(asked).comment) == ("", "nvl:borrow")
    assert shared.attempt("scontrol", "update", f"JobId={asked}", "Requeue=0").returncode


def test_site_with_its_own_plugin_and_partitions(cluster):
    plugin = "function slurm_job_submit(job) job.comment = 'seen' return 0 end\n"
    cluster.write("/etc/slurm/job_submit.lua", plugin + "function slurm_job_modify() return 0 end")
    cluster.configure("partitions: [gpu]\nsubmit: {allow_full_rack: no}")
    cluster.add_to_slurm_conf("PartitionName=other Nodes=ALL")
    assert "keeps spares" in cluster.attempt("sbatch", "-N36", "--segment=18", "--wrap=true").stderr
    assert "nvl" not in cluster.job(cluster.submit("-H", "-N17", "-p", "other")).comment
    job = cluster.start("-N32")
    assert "Comment=seen" in cluster.admin("show", "job", job)
    cluster.crash_application(job)
    checks = ("find", "/run/lab/checks", "-name", f"{job}.*")
    wait("the hooks to know the partition", lambda: cluster.run(*checks, root=True))
