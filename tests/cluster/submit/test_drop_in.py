"""The wrapper beside the real sbatch, and other people's tools on top of both."""

import importlib
import json
import random
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.cluster import by_rack, cluster as boot, names, wait
from pages import ROOT
from slurm_nvl.lab.layout import Spec

pytestmark = pytest.mark.full_racks

SPELLINGS = {
    "nodes": ["-N{}", "-N {}", "-vN{}", "--nodes={}", "--nodes {}"],
    "ntasks": ["-n{}", "-n {}", "--ntasks={}", "--ntasks {}"],
    "ntasks-per-node": ["--ntasks-per-node={}", "--tasks-per-node {}", "--ntasks-per-n={}"],
    "gpus": ["-G{}", "-G {}", "--gpus={}", "--gpus {}"],
    "gpus-per-node": ["--gpus-per-node={}", "--gpus-per-n {}", "--gres=gpu:{}"],
    "gpus-per-task": ["--gpus-per-task={}", "--gpus-per-t {}", "--tres-per-task=gres/gpu={}"],
    "nodelist": ["-w r01n[01-{:02}]", "--nodelist=r02n[01-{:02}]"],
}
VARIABLES = {"gpus": "SBATCH_GPUS"}
NOISE = ["-J '-N 3'", "--comment -n7", '--job-name="a # b"', "--time 5", "-k", "-p gpu", "--nice"]


def generated(chance):
    """A synthetic request, spread over a command line, variables and a script."""
    size, each = chance.randint(1, 50), chance.choice([1, 2, 4])
    request = chance.choice(
        [
            {"nodes": size},
            {"nodes": size, "ntasks": chance.randint(1, 2 * size)},
            {"nodes": f"{size}-{size}", "gpus-per-node": each},
            {"ntasks": size * each - chance.randrange(each), "ntasks-per-node": each},
            {"gpus": size * 4 - chance.randrange(4)},
            {"gpus": size * each, "gpus-per-node": each},
            {"ntasks": size * 4 // each, "gpus-per-task": each},
            {"nodelist": size % 18 + 1},
        ]
    )
    typed, variables, lines = [], [], []
    for name, value in request.items():
        spelling = chance.choice(
            SPELLINGS[name][: 2 if "gpus" in request and name != "gpus" else 9]
        )
        place = chance.choice(["typed", "line", "variable" if name in VARIABLES else "typed"])
        if place == "line":
            lines.append(spelling.format(value) + chance.choice(["", " # -N2", "#-n1"]))
            continue
        if name in ("nodes", "ntasks", "gpus"):  # one that must lose
            lines.append(spelling.format(chance.randint(1, 9)))
        typed += [spelling.format(value)] * (place == "typed")
        variables += [f"{VARIABLES.get(name)}={value}"] * (place == "variable")
    for noise in chance.sample(NOISE, 2):
        chance.choice([typed, lines]).insert(0, noise)
    header = "".join(f"#SBATCH {line}\n{chance.choice(['', '# note', '  '])}\n" for line in lines)
    return variables, shlex.split(" ".join(typed)), f"#!/bin/sh\n{header}true\n#SBATCH -N9\n"


def test_wrapper_counts_nodes_as_sbatch_does(release, pytestconfig):
    chance = random.Random(1)
    with boot(Spec(3, release, stock=True)) as stock, boot(Spec(1, release)) as ours:
        # Without blocks, since the block plugin cannot place a job that gives no node count.
        conf = stock.read("/etc/slurm/slurm.conf").replace("TopologyPlugin=topology/block", "")
        stock.write("/etc/slurm/slurm.conf", conf)
        stock.add_to_slurm_conf()
        for _ in range(150 if pytestconfig.getoption("--every-release") else 50):
            variables, typed, script = generated(chance)
            rest = chance.choice([[], ["/tmp/job.sh", "-N5"]])
            for lab in (stock, ours) if rest else ():
                lab.write("/tmp/job.sh", script)
            real = stock.attempt(
                "env", *variables, "sbatch", *typed, "--test-only", *rest, stdin=script
            )
            wrapper = ("nvl-sbatch", "--nvl-explain=json", "--nvl-off")
            read = ours.attempt("env", *variables, *wrapper, *typed, *rest, stdin=script)
            granted = re.search(r" on nodes (\S+)", real.stderr)
            assert granted, (variables, typed, script, real.stderr)
            # The block plugin would reject this one, so the count is in the fix that is offered.
            fix = re.search(r"gives no node count: add -N(\d+)", read.stderr)
            assert fix or not read.returncode, (variables, typed, script, read.stderr)
            counted = int(fix[1]) if fix else json.loads(read.stdout)["nodes"]
            assert counted == len(names(granted[1])), (variables, typed, script)


def test_installed_as_sbatch_it_behaves_as_sbatch(cluster):
    cluster.run("ln", "-s", "nvl-sbatch", "/usr/local/bin/sbatch", root=True)
    cluster.write("/tmp/quote.sh", "#!/bin/sh\n#SBATCH -J 'open\n")

    def both(*arguments, stdin=""):
        runs = [
            cluster.attempt(
                "env",
                "-u",
                "LANG",
                "sh",
                "-c",
                f'PATH={path} exec sbatch "$@"',
                "-",
                *arguments,
                stdin=stdin,
            )
            for path in ("/usr/local/bin:/usr/bin", "/usr/bin")
        ]
        return [(r.returncode, re.sub(r"\d+", "N", r.stdout), r.stderr) for r in runs]

    for arguments in [
        ["--parsable", "-N32", "--wrap=true"],
        ["--wait", "--wrap=exit 7"],
        ["--help"],
        ["-V"],
        ["--no-such-option"],
        ["-N", "many", "--wrap=true"],
        ["--time"],
        ["/no/such/script"],
        ["/tmp/quote.sh"],
        [],
    ]:
        wrapped, real = both(*arguments)
        assert wrapped == real, arguments
    both("--wait", "-o", "env-%j", stdin="#!/bin/sh\nenv | cut -d= -f1 | sort\n")
    first, second = (
        cluster.run("cat", name) for name in cluster.run("sh", "-c", "ls env-*").split()
    )
    assert first == second != ""
    for program in ("nvl-sbatch", "/usr/bin/sbatch"):
        stop = ("timeout", "--preserve-status", "--signal=PIPE", "2")
        assert cluster.attempt(*stop, program, "--wait", "-H", "--wrap=true").returncode == 141


SUBMITIT = """
import json, socket, submitit
executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(nodes=32, tasks_per_node=1, gpus_per_node=4, timeout_min=5)
job = executor.submit(socket.gethostname)
print(json.dumps([job.job_id, job.results()]))
"""


def install_submitit(cluster):
    for name in ("submitit", "cloudpickle", "typing_extensions"):
        path = Path(importlib.import_module(name).__file__)
        path = path.parent if path.stem == "__init__" else path
        packed = subprocess.check_output(["tar", "-cC", path.parent, path.name])
        subprocess.run(cluster.lab.command(["tar", "-x"]), input=packed, check=True)


@pytest.mark.parametrize(
    "wrapped", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["plain", "wrapped"]
)
def test_submitit(cluster, wrapped):
    if wrapped:
        cluster.run("ln", "-s", "nvl-sbatch", "/usr/local/bin/sbatch", root=True)
    install_submitit(cluster)
    job, hosts = json.loads(
        cluster.run("timeout", "200", "python3", "-c", SUBMITIT).splitlines()[-1]
    )
    assert list(by_rack(hosts).values()) == [16, 16]
    assert cluster.job(job).comment == "nvl:segment=16,signal=12"


def test_verify(shared):
    def verify(*options, inside=(), tasks="--ntasks-per-node=4"):
        job = ("nvl-salloc", "-Q", "-N24", "--nvl-tp=8", "--gpus-per-node=4", *tasks.split())
        return shared.attempt(*job, *inside, "slurm-nvl", "verify", *options)

    layout = json.loads(verify("--json").stdout)
    assert (layout["ok"], layout["group"]) == (True, 8)
    assert [place["segment"] for place in layout["places"]] == [0] * 12 + [1] * 12
    assert all(place["node"].startswith(place["rack"]) for place in layout["places"])
    cut = verify("--ep=32", tasks="")
    assert (cut.returncode, "ranks 32 to 63 span r0" in cut.stderr) == (1, True)
    assert verify(tasks="--ntasks-per-node=4 -m cyclic").returncode == 1
    exports = verify("--export", inside=["srun"], tasks="").stdout.splitlines()
    assert exports.count("export SLURM_NVL_SEGMENT=1") == 12
    outside = shared.attempt("slurm-nvl", "verify")
    assert (outside.returncode, "not inside a running job" in outside.stderr) == (2, True)


GUIDE = (ROOT / "docs/users/guide.md").read_text()
# Stands in for each program that the recipes launch.
PROGRAM = '#!/bin/sh\necho "$SLURMD_NODENAME $*" >>~/launched\nexec sleep infinity\n'


def test_guides_command_lines(shared):
    recipes = re.findall(r"^((?:nvl-)?sbatch .*?) +# ([\d +]+)$", GUIDE, re.M)
    assert len(recipes) == len(re.findall(r"^(?:nvl-)?sbatch (?!--nvl-explain)", GUIDE, re.M)) >= 4
    for line, split in recipes:
        *command, script = shlex.split(line)
        shared.write(f"/home/researcher/{script}", "#!/bin/sh\ntrue\n")
        job = shared.run(*command, script).split()[-1]
        shared.wait_state(job, "COMPLETED")
        counts = sorted(by_rack(shared.job(job).nodes).values(), reverse=True)
        assert counts == [int(count) for count in split.split("+")], line


def install_guides_script(cluster, program=PROGRAM):
    (script,) = re.findall(r"```bash\n(#!/bin/bash\n.*?)```", GUIDE, re.S)
    cluster.write("/usr/local/bin/torchrun", program, "755")
    cluster.write("/tmp/train.sh", script)


def test_guides_script_resumes_from_its_checkpoint(cluster):
    install_guides_script(cluster)
    job = cluster.run("sbatch", "--parsable", "/tmp/train.sh").strip()
    nodes = cluster.wait_for_tasks(job).nodes
    assert "--resume" not in cluster.run("cat", "launched")
    cluster.run(
        "sh",
        "-c",
        "rm launched; touch checkpoints/train.sh/step-90.pt checkpoints/train.sh/step-100.pt",
    )
    cluster.lab.fail(min(nodes))
    after = cluster.wait_for_tasks(job, restarts=1).nodes
    launched = wait("the launches", lambda: cluster.run("cat", "launched").splitlines())
    assert {line.split()[0] for line in launched} == after
    assert all("--resume checkpoints/train.sh/step-100.pt" in line for line in launched)
    assert all(f"{min(after)}:29500" in line for line in launched)


def test_guides_script_ends_when_one_rank_does(cluster):
    install_guides_script(
        cluster, '#!/bin/sh\n[ "$SLURM_NODEID" = 7 ] && sleep 2 && exit 1\nexec sleep 999\n'
    )
    cluster.wait_state(cluster.run("sbatch", "--parsable", "/tmp/train.sh").strip(), "FAILED")


def test_guides_chain_has_one_link_running_through_a_restart(cluster):
    install_guides_script(cluster)
    (recipe,) = re.findall(r"```bash\n(for .*?)```", GUIDE, re.S)
    cluster.run("sh", "-ec", f"cp /tmp/train.sh .; {recipe}")
    first, *later = sorted(cluster.jobs(), key=int)
    victim = min(cluster.wait_for_tasks(first).nodes)
    cluster.lab.fail(victim, "gpu")
    cluster.crash_application(first)
    assert victim not in cluster.wait_running(first, restarts=1).nodes
    assert [cluster.job(job).reason for job in later] == ["Dependency"] * 2


def test_guides_submitit_job_goes_on_from_where_it_was(small_site):
    site = small_site
    install_submitit(site)
    (recipe,) = re.findall(r"```python\n(.*?)```", GUIDE, re.S)
    one_step = "def train_one_step(state):\n    print('step', state, flush=True); time.sleep(0.2)\n"
    site.run("python3", "-c", f"import time\n{one_step}{recipe}")
    (job,) = site.jobs()

    def steps():
        return re.findall(r"^step (\d+)", site.read(f"/home/researcher/logs/{job}_0_log.out"), re.M)

    wait("some progress", lambda: len(steps()) > 5)
    victim = max(site.job(job).nodes)
    site.lab.fail(victim)
    # Without its signal, the job would ignore SIGTERM for all of KillWait, which is 30 s.
    assert victim not in site.wait_running(job, restarts=1, limit=25).nodes
    count = len(steps())
    wait("more progress", lambda: len(steps()) > count)
    assert steps().count("0") == 1
