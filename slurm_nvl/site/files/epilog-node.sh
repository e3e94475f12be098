# Epilog: keep this node COMPLETING, and so out of the scheduler's reach, until the job's fence is
# up or another reservation of ours covers the node. The pauses grow, to spare the controller.
timeout -s KILL 6 sh -c '
    for pause in 0.4 0.6 1 1 2; do
        scontrol show reservation "nvl-fence-$SLURM_JOB_ID" && break
        scontrol show node "$SLURMD_NODENAME" | grep "^ *ReservationName=nvl-" && break
        sleep $pause
    done' </dev/null >/dev/null 2>&1
exit 0
