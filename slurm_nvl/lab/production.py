"""The site of `lab up --site production`: the settings and scripts that real clusters have."""

from __future__ import annotations

from slurm_nvl.lab import layout
from slurm_nvl.model.hostlist import fold

GPU_PARTITIONS = ("batch", "interactive", "preemptible")
ACCOUNTS = {layout.USER: "research", "alice": "research", "bob": "vision", "carol": "vision"}
# Every user may use each of these. "normal" is the default.
QOS = {
    "scavenger": "Priority=0",
    "capped": "Priority=10 GrpTRES=node={slice}",
    "per-user": "Priority=10 MaxTRESPerUser=node={slice}",
    "urgent": "Priority=100 Preempt=normal,scavenger",
}
SITE_LOG = "/var/log/slurm/site"  # each of the site's scripts adds a line to its file there

_SCHEDULING = """\
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
PriorityType=priority/multifactor
PriorityWeightAge=1000
PriorityWeightFairshare=1000
PriorityWeightQOS=10000
PreemptType=preempt/qos
PreemptMode=REQUEUE
DependencyParameters=kill_invalid_depend
PrivateData=jobs,usage,users,reservations
ReturnToService=1
"""
_JOB_SUBMIT = """\
-- The site's own plugin. Its billing reads AdminComment as JSON.
function slurm_job_submit(job, _, uid)
  job.admin_comment = string.format('{"billing": {"uid": %d}}', uid)
  return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
"""
_CRUN = "crun --rootless=true --cgroup-manager=disabled --root=/dev/shm/crun-%U"
_CONTAINER = "%n.%j.%s.%t"
OCI_CONF = f"""\
RunTimeRun="{_CRUN} run --bundle %b {_CONTAINER}"
RunTimeQuery="{_CRUN} state {_CONTAINER}"
RunTimeKill="{_CRUN} kill {_CONTAINER} KILL"
RunTimeDelete="{_CRUN} delete --force {_CONTAINER}"
"""
_SCRIPT_KEYS = ("Prolog", "Epilog", "TaskEpilog", "EpilogSlurmctld")


def files(spec: layout.Spec) -> dict[str, str]:
    """Return the files that slurm.conf includes, and the site's plugin, by name."""
    gpu_nodes = fold(node for rack in spec.inventory.racks for node in rack.nodes)
    partitions = f"""\
PartitionName=DEFAULT Nodes={gpu_nodes} DefaultTime=12:00:00 MaxTime=5-0
PartitionName=batch Default=YES
PartitionName=interactive DefaultTime=60 MaxTime=8:00:00
PartitionName=preemptible AllowQos=scavenger
PartitionName=cpu Nodes={fold(spec.cpu_nodes)}
"""
    hooks = "".join(f"{key}={layout.SLURM_DIR}/{_script_name(key)}\n" for key in _SCRIPT_KEYS)
    return {
        "scheduling.conf": _SCHEDULING,
        "scripts.conf": f"JobSubmitPlugins=lua\n{hooks}",
        "partitions.conf": partitions,
        "job_submit.lua": _JOB_SUBMIT,
    }


def scripts() -> dict[str, str]:
    line = '#!/bin/sh\necho "$SLURM_JOB_ID ${{SLURMD_NODENAME:-}}" >>"{}/{}-$SLURM_JOB_USER"\n'
    return {_script_name(key): line.format(SITE_LOG, key) for key in _SCRIPT_KEYS}


def _script_name(key: str) -> str:
    return f"site-{key.lower()}.sh"


def sacctmgr_commands(spec: layout.Spec) -> list[str]:
    return [
        "add cluster lab",
        *(f"add qos {name} {text.format(slice=spec.shape.slice)}" for name, text in QOS.items()),
        "modify qos normal set Priority=10 Preempt=scavenger",
        f"modify cluster lab set QOS=normal,{','.join(QOS)} DefaultQOS=normal",
        f"add account {','.join(sorted(set(ACCOUNTS.values())))}",
        *(f"add user {user} Account={account}" for user, account in ACCOUNTS.items()),
    ]


def reservations(spec: layout.Spec) -> list[str]:
    """Return the arguments of 'scontrol create' for each of the site's reservations."""
    teams = fold(spec.inventory.racks[0].nodes[:4])
    return [
        "ReservationName=maintenance StartTime=now+6days Duration=4:00:00 Nodes=ALL Users=root "
        "Flags=MAINT,WEEKLY,IGNORE_JOBS",
        f"ReservationName=vision StartTime=now+2days Duration=2-0 Nodes={teams} Accounts=vision",
    ]
