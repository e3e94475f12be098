# Epilog. A job that the daemon has requeued has its fence, and its restart waits for this.
fence=nvl-fence-$SLURM_JOB_ID
[ "${SLURM_JOB_EXIT_CODE:-0}" = 0 ] && [ "${SLURM_JOB_RESERVATION:-}" != "$fence" ] &&
    timeout -s KILL 30 scontrol show reservation "$fence" && exit 0
# Every wait inside is bounded, and this bounds a fault of ours.
timeout -s KILL $((@PROBING@ + 125)) @PYTHON@ -m slurm_nvl.agent.epilog @GRACE@ @PROBING@
exit 0
