# Checks this node and reports to the daemon: as HealthCheckProgram, or from cron. Earlier sites
# have it as an Epilog too.
# It always exits with 0, since Slurm drains a node whose epilog fails.
export PATH=@PATH@:/usr/local/bin:/usr/sbin SLURM_NVL_CONFIG=@CONFIG@
# Slurm gives SLURM_CONF only to some of its scripts. This one was written beside that file.
[ "${SLURM_CONF:-}" ] || [ ! -e "${0%/*}/slurm.conf" ] || export SLURM_CONF="${0%/*}/slurm.conf"
if [ -n "${SLURM_JOB_ID:-}" ]; then
    # Only after a job that failed for a cause not yet known. Its restart would wait for this.
    [ "${SLURM_JOB_EXIT_CODE:-0}" = 0 ] && exit 0
    timeout 5 scontrol show reservation "nvl-fence-$SLURM_JOB_ID" 2>&1 | grep -q 'cause=[[:alnum:]]' && exit 0
fi
cd / && timeout -s KILL 55 @PYTHON@ -m slurm_nvl health check --report </dev/null >/dev/null
exit 0
