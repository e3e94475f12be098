# Epilog. While it runs, this node is COMPLETING, and so out of the scheduler's reach.
exec </dev/null >/dev/null 2>&1
cd / || exit 0
checks=@CHECKS@ run=$SLURM_JOB_ID.${SLURM_JOB_START_TIME:-0}

# Wait for the job's fence. Any node may be the dead one, so three of them try to make it. The
# others look five times, which takes longer behind a busy controller, as making the fence does.
fence() {
    timeout -s KILL 30 sh -c '
        # Whether the job has its fence, or this node is in another or is a spare. It is one call.
        held() {
            ours=$(scontrol --oneliner show reservation | sed -En \
                "s/^ReservationName=nvl-(fence-[0-9]+|spares) [^ ]+ [^ ]+ [^ ]+ Nodes=([^ ]+).*/\1 \2/p")
            echo "$ours" | grep "^fence-$SLURM_JOB_ID " && return
            nodes=$(echo "$ours" | cut -d " " -f 2 | paste -sd ,)
            [ "$nodes" ] && scontrol show hostnames "$nodes" | grep -Fx "$SLURMD_NODENAME"
        }
        if [ "$1" = 0 ]; then
            name=nvl-fence-$SLURM_JOB_ID
            [ "${SLURM_JOB_RESERVATION:-}" != "$name" ] && scontrol show reservation "$name" && exit
            squeue -hj "$SLURM_JOB_ID" -t all -O PreemptTime | grep "[0-9]" && exit
        fi
        set -- $(scontrol show hostnames "$SLURM_JOB_NODELIST")
        eval "first=\$1 middle=\${$((($# + 1) / 2))} last=\${$#}"
        case "$SLURMD_NODENAME" in "$first" | "$last") exec "$0" -m slurm_nvl.daemon.hook --fence-only ;; esac
        for pause in 0.4 0.6 1 1 2; do
            sleep $pause
            held && exit
            [ "$pause,$SLURMD_NODENAME" = "0.6,$middle" ] && exec "$0" -m slurm_nvl.daemon.hook --fence-only
        done' @PYTHON@ "$status"
}

# Have this node probed, and drain it if it has failed. With "wait" unset, only ask for the probe.
probe() {
    if [ ! -e "$checks/checked/$run" ] && [ -d "$checks/asked" ]; then
        ln -sT none "$checks/asked/$run"  # anyone may write there, so no file is opened
        [ "$wait" ] || return
        # A watcher that has not taken the request within two seconds is not running.
        for tenths in $(seq $((10 * (@PROBING@ + 5)))); do
            [ -e "$checks/checked/$run" ] && break
            [ "$tenths" -gt 20 ] && [ -L "$checks/asked/$run" ] && break
            sleep 0.1
        done
    fi
    [ -e "$checks/checked/$run" ] && [ ! -s "$checks/checked/$run" ] && return
    [ "$wait" ] || [ -s "$checks/checked/$run" ] || return
    # With no watcher, this keeps the count of checks itself.
    [ -d "$checks/asked" ] || { mkdir -p "$checks/checked" && : >"$checks/checked/$run"; }
    PATH=$PATH:/usr/local/bin:/usr/sbin timeout -s KILL 55 @PYTHON@ -m slurm_nvl health check --drain
}

if [ "$status" -le 1 ]; then
    [ "$several" ] && fence
    exit 0
fi
# The job failed by its own account. One that ran for a minute gets everything; in a storm of short
# ones, the node is let go at once and probed when the watcher has time.
wait=yes
if [ "$ran" -lt 60 ]; then
    [ -d "$checks/asked" ] || find "$checks/checked" -type f -mmin +1 -delete
    storm=$((ran < 3 ? 1 : 3))
    set -- $(find "$checks/checked" -name '[0-9]*[0-9]' -mmin -1)
    [ $# -ge $storm ] && wait=
fi
# If the TaskEpilog has not held it for a verdict on its nodes, a fence stands in for that. Where
# there is a TaskEpilog, it has left a short job out on purpose.
if [ "$several" ] && [ "$wait" ] && [ "$ran" -ge 3 ] &&
    [ ! -e "$checks/asked/$run.held" ] && [ ! -e "$checks/checked/$run.held" ]; then
    [ "$ran" -lt 60 ] && grep -qis '^ *TaskEpilog=.*/nvl-task-epilog' "${SLURM_CONF:-}" || fence
fi
probe
exit 0
