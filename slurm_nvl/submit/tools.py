"""The options of sbatch, salloc and srun, in just enough detail to parse a command line."""

from typing import NamedTuple


class Tool(NamedTuple):
    name: str
    takes_value: dict[str, bool]  # by long name: may its value be the next word?
    short: dict[str, str]
    variables: dict[str, str]  # the option that each environment variable sets


# "name" takes no value, "name=" needs one, "name?" takes one only if it is joined on.
# A short form goes before a colon.
_COMMON = """A:account= acctg-freq= autocomplete= bb= bbf= b:begin= D:chdir= cluster=
    cluster-constraint= M:clusters= comment= consolidate-segments C:constraint= container=
    container-id= container-type= contiguous S:core-spec= cores-per-socket= cpu-freq= cpus-per-gpu=
    c:cpus-per-task= deadline= delay-boot= d:dependency= m:distribution= x:exclude= exclusive?
    extra= B:extra-node-info= gpu-bind= gpu-freq= G:gpus= gpus-per-node= gpus-per-socket=
    gpus-per-task= gres= gres-flags= h:help hint= H:hold J:job-name= L:licenses= mail-type=
    mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mem-update= mincpus= network=
    nice? k:no-kill? F:nodefile= w:nodelist= N:nodes= n:ntasks= ntasks-per-core= ntasks-per-gpu=
    ntasks-per-node= ntasks-per-socket= ntasks-per-tres= oom-kill-step? O:overcommit
    s:oversubscribe p:partition= prefer= priority= profile= q:qos= Q:quiet reboot reservation=
    resources= resv-ports? segment= signal= sockets-per-node= spread-job spread-segments stepmgr
    switches= tasks-per-node= thread-spec= threads-per-core= t:time= time-min= tmp= tres-bind=
    tres-per-task= usage use-min-nodes v:verbose V:version wckey="""
_FILES = "e:error= export= i:input= open-mode= o:output= propagate? test-only"
_OWN = {
    "sbatch": f"""{_FILES} a:array= batch= context= export-file= external get-user-env? gid=
        ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue? uid= W:wait wait-all-nodes=
        wrap=""",
    "salloc": "bell I:immediate? K:kill-command? no-bell no-shell wait-all-nodes= x11?",
    "srun": f"""{_FILES} accel-bind= async bcast? bcast-exclude= compress? cpu-bind= cpu_bind=
        X:disable-status epilog= exact external-launcher? het-group= ignore-signals= I:immediate?
        interactive jobid= K:kill-on-bad-exit? l:label mpi= msg-timeout= multi-prog Z:no-allocate
        overlap? pack-group= E:preserve-env prolog= pty? quit-on-interrupt r:relative= send-libs?
        slurmd-debug= task-epilog= task-prolog= T:threads= treewidth= u:unbuffered W:wait=
        wait-for-children whole x11?""",
}
_FROM_ENVIRONMENT = "partition gpus gpus-per-node gpus-per-socket gpus-per-task gres tres-per-task"
_SRUN_VARIABLES = {
    "SLURM_JOB_ID": "jobid",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SLURM_JOB_NUM_NODES": "nodes",
}


def tool(name: str) -> Tool:
    takes_value, short = {}, {}
    for entry in f"{_COMMON} {_OWN[name]}".split():
        letter, _, option = entry.rpartition(":")
        takes_value[option.rstrip("=?")] = option.endswith("=")
        short[letter] = option
    prefix = "SLURM" if name == "srun" else name.upper()
    variables = {f"{prefix}_{o.upper().replace('-', '_')}": o for o in _FROM_ENVIRONMENT.split()}
    variables[f"{name.upper()}_SEGMENT_SIZE"] = "segment"
    return Tool(name, takes_value, short, variables | (_SRUN_VARIABLES if name == "srun" else {}))
