"""Real launchers find each other again after the swap of rank 1's node, and then of rank 0's."""

import shutil
import subprocess

import pytest

from harness import launchers
from harness.cluster import wait
from harness.service import recipe
from harness.standby import StandbyJob
from slurm_nvl.lab.layout import USER_HOME

GENEROUS = "guardrails: {drains_per_rack: 12, percent_drained: 100, drains_per_hour: 99}"
FROM_CONDA = pytest.mark.skipif(not shutil.which("micromamba"), reason="it comes from conda-forge")
THOROUGH = (FROM_CONDA, pytest.mark.thorough)
# A site's plugin with a switch and an option. It needs no header, so any compiler will do.
PLUGIN = r"""
struct option { char *name, *value, *usage; int has_value, key; void *take; };
extern int spank_setenv(void *, const char *, const char *, int);
extern char *strdup(const char *);
const char plugin_name[] = "site", plugin_type[] = "spank";
const unsigned plugin_version = VERSION, spank_plugin_version = 1;
static char *given[2] = {"no", "none"};
static int take(int key, const char *value, int remote) {
  given[key] = key ? strdup(value) : "yes";
  return 0;
}
struct option spank_options[] = {
  {"site-switch", 0, "a switch", 0, 0, take}, {"site-value", "WORD", "a value", 1, 1, take}, {0}};
int slurm_spank_task_init(void *spank, int count, char **words) {
  return spank_setenv(spank, "SWITCH", given[0], 1) || spank_setenv(spank, "VALUE", given[1], 1);
}
"""


def survives(lab, launcher, *sruns):
    lab.configure(GENEROUS)
    launchers.install(lab, launcher)
    calm = launchers.result_of(lab, launcher, "srun", faults=False)
    for srun in sruns:
        assert launchers.result_of(lab, launcher, srun, faults=True) == calm, srun


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("submitit", marks=FROM_CONDA),
        *(pytest.param(name, marks=THOROUGH) for name in ("lightning", "torchrun", "jax", "pmi2")),
    ],
)
def test_a_launcher_ends_with_the_result_of_a_run_with_no_fault(small_site, launcher):
    survives(small_site, launcher, "srun", "nvl-srun")


def test_open_mpi_does_so_under_its_own_mpirun(small_site):
    survives(small_site, "mpirun", "mpirun")


@pytest.mark.parametrize("release", ["24.11"])  # Debian builds its 26.05 without the PMIx plugin
@pytest.mark.debian_slurm
def test_open_mpi_does_so_under_slurms_pmix(small_site):
    survives(small_site, "pmix", "srun", "nvl-srun")


@pytest.mark.debian_slurm
@pytest.mark.parametrize("launcher", [pytest.param("torchrun", marks=THOROUGH)])
def test_a_launcher_does_so_in_slurms_containers(small_site, launcher):
    launchers.make_bundle(small_site)
    sruns = (f"{srun} --container={launchers.BUNDLE} /only-here" for srun in ("srun", "nvl-srun"))
    survives(small_site, launcher, *sruns)


@pytest.mark.debian_slurm
def test_a_script_that_starts_in_a_container_is_left_as_it_is(small_site):
    lab = small_site
    launchers.make_bundle(lab)
    options = ("-N2", "--nvl-standby=1", f"--container={launchers.BUNDLE}")
    job = lab.submit(*options, script="#!/bin/sh\n/only-here echo inside\n", using="nvl-sbatch")
    lab.wait_state(job, "COMPLETED")
    assert "inside" in lab.output(job) and ",runner" not in lab.job(job).comment


def test_nvl_srun_knows_a_plugins_switch_from_its_options(small_site, tmp_path):
    lab = small_site
    major, minor, micro = map(int, lab.version.split("."))
    compiling = ["cc", "-shared", "-fPIC", f"-DVERSION={major << 16 | minor << 8 | micro}", "-xc"]
    subprocess.run(
        [*compiling, "-o", tmp_path / "site.so", "-"], input=PLUGIN, text=True, check=True
    )
    with open(tmp_path / "site.so", "rb") as built:
        copying = lab.lab.command(["sh", "-c", "cat >/opt/site.so"], root=True)
        subprocess.run(copying, stdin=built, check=True)
    lab.write("/etc/slurm/plugstack.conf.d/site.conf", "required /opt/site.so\n")
    lab.write(
        "/opt/train", '#!/bin/sh\ncd; echo "$SWITCH $VALUE $*" >>said\nexec ./task.sh\n', "755"
    )
    lab.write(f"{USER_HOME}/word", "#!/bin/sh\n", "755")
    script = "#!/bin/bash\nnvl-srun --unheard-of train\n"
    script += "nvl-srun --chdir=/opt --site-value word --site-switch train -x y\n"
    job = StandbyJob(lab, nodes=2, script=script)
    lab.lab.fail(job.first[0])
    job.ranks("0.1")
    assert lab.run("cat", "said") == "yes word -x y\n" * 4
    assert "put -- before the command" in lab.output(job.id)


@pytest.mark.full_racks
def test_generators_go_on_while_their_trainer_is_swapped(site):
    program = "#!/bin/sh\necho $1 $SLURMD_NODENAME >>starts\nexec sleep infinity\n"
    site.write("/usr/local/bin/python", program, "755")
    job = site.submit(script=recipe("generate.py"), using="nvl-sbatch")
    starts = lambda: [x.split() for x in site.read(f"{USER_HOME}/starts").splitlines()]  # noqa: E731
    first = wait("every task", lambda: len(starts()) == 32 and starts())
    trainer = sorted(node for name, node in first if name == "train.py")
    assert (len({node for _, node in first}), len({node[:3] for node in trainer})) == (32, 1)
    site.lab.fail(trainer[3])
    wait("the new trainer", lambda: len(starts()) == 48 and len(site.tasks()) == 32)
    assert {name for name, _ in starts()[32:]} == {"train.py"}
    assert site.job(job).restarts == 0
