# This always exits with 0: Slurm drains a node whose epilog fails.
export PATH=@PATH@:/usr/local/bin:/usr/sbin SLURM_NVL_CONFIG=@CONFIG@
case "${SLURM_JOB_PARTITION:-}" in @PARTITIONS@) ;; *) exit 0 ;; esac
@STATUS@# Nearly all jobs end with no error, in their first run or after a minute. Python would only let
# them go, so it is not started.
if [ "${SLURM_JOB_EXIT_CODE:-0}" = 0 ]; then
    [ "${SLURM_JOB_RESTART_COUNT:-0}" = 0 ] && exit 0
    [ $((${SLURM_JOB_END_TIME:-0} - ${SLURM_JOB_START_TIME:-0})) -gt 60 ] && exit 0
fi
exec </dev/null >/dev/null 2>&1
cd / || exit 0
