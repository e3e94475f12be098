"""Submits the work as submitit's own script. Usage: with_submitit.py FOLDER LAUNCHER NODES."""

import socket
import sys

import rounds
import submitit


def task(folder):
    job = submitit.JobEnvironment()
    assert (job.num_nodes, job.hostname) == (len(job.hostnames), socket.gethostname())
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    rounds.work_with_torch(folder)


folder, launcher, nodes = sys.argv[1:]
executor = submitit.SlurmExecutor(f"{folder}/logs", python="python")
setup = ['srun() { nvl-srun "$@"; }'] if launcher == "nvl-srun" else []
executor.update_parameters(nodes=int(nodes), ntasks_per_node=1, time=30, setup=setup)
print(executor.submit(task, folder).job_id)
