# Epilog: keep this node COMPLETING, and so out of the scheduler's reach, until the job's fence is
# up or another reservation of ours covers the node. The pauses grow, to spare the controller.
# After a failed launch Slurm kills its own epilog at once, so the job's last node sets the fence.
export SLURM_NVL_CONFIG=@CONFIG@
timeout -s KILL 6 sh -c '
    for pause in 0.4 0.6 1 1 2; do
        scontrol show reservation "nvl-fence-$SLURM_JOB_ID" && break
        scontrol show node "$SLURMD_NODENAME" | grep "^ *ReservationName=nvl-" && break
        [ "$pause,${SLURM_JOB_EXIT_CODE:-0}" = 0.6,0 ] &&
            scontrol show hostnames "$SLURM_JOB_NODELIST" | tail -n 1 | grep -Fx "$SLURMD_NODENAME" &&
            cd / && "$0" -m slurm_nvl.daemon.hook --fence-only
        sleep $pause
    done' @PYTHON@ </dev/null >/dev/null 2>&1
exit 0
