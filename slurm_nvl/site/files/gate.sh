# Both hooks always exit 0: Slurm drains a node whose epilog fails.
# They act on the same jobs: those of several nodes, in a managed partition, that may have failed.
export PATH=@PATH@
case "${SLURM_JOB_PARTITION:-}" in @PARTITIONS@) ;; *) exit 0 ;; esac
if [ -z "${SLURM_HET_JOB_ID:-}" ]; then  # else another component may be the one that failed
    case "${SLURM_JOB_NODELIST:-}" in *[[,]*) ;; *) exit 0 ;; esac
    if [ "${SLURM_JOB_EXIT_CODE:-0}" = 0 ]; then
        # A launch on a dead node also ends with 0, but within seconds and with a requeue.
        [ "${SLURM_JOB_RESTART_COUNT:-0}" = 0 ] && exit 0
        [ $(($(date +%s) - ${SLURM_JOB_START_TIME:-0})) -gt 60 ] && exit 0
    fi
fi
