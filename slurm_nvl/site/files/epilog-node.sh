# Epilog: keep this node COMPLETING, and so out of the scheduler's reach, until the fence is up.
# The pauses grow so that a large job does not flood the controller.
timeout -s KILL 6 sh -c '
    for pause in 0.2 0.3 0.5 1 1 2; do
        sleep $pause
        scontrol show reservation "nvl-fence-$SLURM_JOB_ID" && break
    done' </dev/null >/dev/null 2>&1
exit 0
