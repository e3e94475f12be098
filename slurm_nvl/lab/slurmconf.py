"""Slurm's own configuration for a lab."""

from __future__ import annotations

from slurm_nvl.lab import layout, network, production
from slurm_nvl.model.hostlist import fold

SWEEPER_NAME = "lab-sweeper.sh"
SWEEPER = """\
#!/bin/sh
# Ends what a job left on this node, as a cgroup would. proctrack/linuxproc loses a requeued job's
# srun, which would time out and kill the restarted job's step. /proc shows only this node.
PATH=/usr/bin
for file in $(grep -lsz '^SLURM_TASK_PID=' /proc/[0-9]*/environ); do
    pid=${file#/proc/} && pid=${pid%/environ}
    [ "$pid" -gt 1 ] && grep -qszx "SLURM_JOB_ID=$SLURM_JOB_ID" "$file" && kill -KILL "$pid"
done
exit 0
"""

_FIRST_PORT = 17000

# The plain site's SlurmdTimeout. Slurm's 300 s would make a lost node a long wait.
SHORT_TIMEOUT = 21
# A frozen node stalls a round of pings for twice MessageTimeout. That must stay under two thirds of
# SlurmdTimeout, or healthy nodes are set down with it.
_TIMERS = "SlurmdTimeout={}\nMessageTimeout=6\n"

_SWEEPING = f"Epilog={layout.SLURM_DIR}/{SWEEPER_NAME}\n"
_BASE = f"""\
ClusterName=lab
SlurmctldHost=lab(127.0.0.1)
SlurmUser=slurm
AuthType=auth/munge
StateSaveLocation=/var/spool/slurmctld
SlurmctldPidFile={layout.CONTROLLER_PID_FILE}
SlurmctldLogFile={layout.LOG_DIR}/slurmctld.log
SlurmdSpoolDir=/var/spool/slurmd/%n
SlurmdPidFile=/var/spool/slurmd/%n.pid
SlurmdLogFile={layout.LOG_DIR}/%n.log
SlurmdParameters=config_overrides
TreeWidth=1024
ProctrackType=proctrack/linuxproc
{_SWEEPING}\
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
"""
# For paper racks, whose nodes have no slurmd. Slurm does not ping a node that is powered down or
# powering up, and with these settings such a node never finishes powering up.
_PAPER = """\
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=864000
ResumeTimeout=60000
ResumeRate=0
MaxJobCount=100000
MaxArraySize=20001
"""
_ACCOUNTING = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=lab\n"
SLURMDBD_CONF = f"""\
DbdHost=lab
SlurmUser=slurm
PidFile=/var/spool/slurmctld/slurmdbd.pid
LogFile={layout.LOG_DIR}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageUser=slurm
"""


def files(spec: layout.Spec, extra_lines: list[str]) -> dict[str, str]:
    """Return Slurm's configuration files, by name."""
    gpus = layout.SHAPE.gpus_per_node
    size = f"CPUs={2 * gpus} RealMemory=8192 Gres=gpu:{gpus}"
    nodes = [f"NodeName={fold(spec.nodes)} {_address_fields(spec)}{size}"]
    if paper := [node for rack in spec.inventory.racks[spec.racks :] for node in rack.nodes]:
        nodes.append(f"NodeName={fold(paper)} State=CLOUD {size}")
    base = _BASE
    if spec.production:
        base = base.replace("127.0.0.1", network.CONTROLLER_ADDRESS)
    if timeout := spec.slurmd_timeout or (0 if spec.production or spec.in_vm else SHORT_TIMEOUT):
        base += _TIMERS.format(timeout)
    if spec.in_vm:
        base = base.replace("linuxproc", "cgroup").replace(_SWEEPING, "")
    if paper:
        base += _PAPER
    if spec.configless:
        base = base.replace(f"{layout.SLURM_DIR}/", "") + "SlurmctldParameters=enable_configless\n"
    if spec.has_slurmdbd:
        base += _ACCOUNTING
    with_gpus = f"NodeName={fold(spec.nodes)} " if spec.production else ""
    others = {
        "cgroup.conf": f"CgroupPlugin={'cgroup/v2' if spec.in_vm else 'disabled'}\n",
        "gres.conf": f"AutoDetect=off\n{with_gpus}Name=gpu File=/dev/nvidia[0-{gpus - 1}]\n",
    }
    if spec.production:
        nodes.append(f"NodeName={fold(spec.cpu_nodes)} CPUs=8 RealMemory=8192")
        included = {"nodes.conf": "\n".join([*nodes, ""]), **production.files(spec)}
        others |= included | {"oci.conf": production.OCI_CONF}
        lines = [f"Include {layout.SLURM_DIR / n}" for n in included if n.endswith(".conf")]
    else:
        lines = [*nodes, "PartitionName=gpu Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE"]
    return {"slurm.conf": base + "\n".join([*extra_lines, *lines, ""]), **others}


def _address_fields(spec: layout.Spec) -> str:
    """Return a port for each node, where they share an address.

    As one range, since every command parses this file, and a line for each node would slow it.
    """
    ports = f"[{_FIRST_PORT}-{_FIRST_PORT + len(spec.nodes) - 1}]"
    return "" if spec.production else f"NodeAddr=127.0.0.1 Port={ports} "
