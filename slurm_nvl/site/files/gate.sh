# Both hooks always exit 0: Slurm drains a node whose epilog fails.
# They act on the same jobs: those of several nodes that failed, in a managed partition.
if [ -z "${SLURM_HET_JOB_ID:-}" ]; then
    [ "${SLURM_JOB_EXIT_CODE:-0}" = 0 ] && exit 0
    case "${SLURM_JOB_NODELIST:-}" in *[[,]*) ;; *) exit 0 ;; esac
fi
case "${SLURM_JOB_PARTITION:-}" in @PARTITIONS@) ;; *) exit 0 ;; esac
export PATH=@PATH@
