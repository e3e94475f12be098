"""Real launchers in a lab, each with a program that is not written for standbys."""

from __future__ import annotations

import contextlib
import json

from harness import pytorch
from harness.cluster import Cluster, wait
from slurm_nvl.lab.layout import USER_HOME, USER_ID

NODES = 2
BUNDLE = "/opt/bundle"
# The lab's nodes are too alike for Open MPI, which would take them for one machine.
_OPEN_MPI = "export OMPI_MCA_coll=^han,sm,hcoll,ucc OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp "
_OPEN_MPI += "OMPI_MCA_btl_tcp_if_include=eth0 PMIX_MCA_gds=hash"
SCRIPTS = {
    "lightning": "{srun} python with_lightning.py {folder}",
    "jax": "{srun} /opt/jax/bin/python with_jax.py {folder}",
    "torchrun": """export MASTER_ADDR=$(hostname)
{srun} sh -c 'exec torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_NODEID \
--master-addr $MASTER_ADDR with_torchrun.py {folder}'""",
    "pmix": _OPEN_MPI + "\n{srun} --mpi=pmix python3 with_mpi.py {folder}",
    "mpirun": _OPEN_MPI + "\nmpirun --bind-to none python3 with_mpi.py {folder}",
    "pmi2": "export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp\n"
    "{srun} --mpi=pmi2 /opt/mpich/bin/python with_mpi.py {folder}",
}


def install(cluster: Cluster, launcher: str) -> None:
    if launcher in ("lightning", "torchrun", "submitit"):
        pytorch.install(cluster)
    elif name := {"jax": "jax", "pmi2": "mpich"}.get(launcher):
        pytorch.copy_in(cluster, pytorch.environment(name))
    pytorch.copy_programs(cluster)


def make_bundle(cluster: Cluster) -> None:
    """Make an OCI bundle with the lab's own programs, and /only-here, which runs its arguments."""
    shared = ("/usr", "/etc", "/opt", "/home", "/dev", "/proc", "/sys", "/tmp", "/var")
    identity = [{"containerID": USER_ID, "hostID": USER_ID, "size": 1}]
    config = {
        "ociVersion": "1.0.0",
        "root": {"path": "rootfs"},
        "process": {"user": {"uid": USER_ID, "gid": USER_ID}, "cwd": USER_HOME, "args": ["sh"]},
        "mounts": [{"destination": p, "source": p, "options": ["rbind"]} for p in shared],
        "linux": {
            "namespaces": [{"type": "user"}, {"type": "mount"}],
            "uidMappings": identity,
            "gidMappings": identity,
        },
    }
    making = f"mkdir -p {BUNDLE}/rootfs && cd {BUNDLE}/rootfs && cp -P /bin /lib* . && mkdir $@"
    cluster.run("sh", "-c", making, "-", "run", *(f".{path}" for path in shared), root=True)
    cluster.write(f"{BUNDLE}/rootfs/only-here", '#!/bin/sh\nexec "$@"\n', "755")
    cluster.write(f"{BUNDLE}/config.json", json.dumps(config))
    cluster.run("chown", "-R", str(USER_ID), BUNDLE, root=True)


def result_of(cluster: Cluster, launcher: str, srun: str, faults: bool, limit: float = 120) -> str:
    """Run the program, and return its result. With `faults`, ranks 1 and 0 are swapped in turn."""
    folder = cluster.run("mktemp", "-d", f"{launcher}-XXXX").strip()
    if not faults:
        cluster.run("touch", f"{folder}/calm")
    submit = ("env", f"NVL_STANDBY={2 * faults}", "SBATCH_EXCLUSIVE=")
    if launcher == "submitit":
        job = cluster.run(*submit, "python", "with_submitit.py", folder, srun, str(NODES)).strip()
    else:
        script = f"#!/bin/bash\n{SCRIPTS[launcher].format(srun=srun, folder=folder)}\n"
        sizes = (f"--nodes={NODES}", "--ntasks-per-node=1")
        job = cluster.run(*submit, "sbatch", "--parsable", *sizes, stdin=script).strip()

    def said() -> str:
        return cluster.output(job) + cluster.attempt("sh", "-c", f"cat {folder}/logs/*.err").stdout

    def nodes_after(done: int) -> list[str]:
        nodes = [cluster.read(f"{USER_HOME}/{folder}/node-{done}-{n}") for n in range(NODES)]
        assert cluster.job(job).state in ("PENDING", "RUNNING"), said()
        return nodes if all(nodes) else []

    failed: list[str] = []
    for done, rank in ((1, 1), (2, 0)) if faults else ():
        nodes = wait(f"round {done} of job {job}", lambda: nodes_after(done), limit)  # noqa: B023
        assert set(failed).isdisjoint(nodes)
        failed.append(nodes[rank])
        cluster.lab.fail(nodes[rank])
    with contextlib.suppress(TimeoutError):  # the next line fails, and shows the job's output
        wait("its end", lambda: cluster.job(job).state in ("COMPLETED", "FAILED"), limit)
    assert (cluster.job(job).state, cluster.job(job).restarts) == ("COMPLETED", 0), said()
    return cluster.run("cat", f"{folder}/result")
