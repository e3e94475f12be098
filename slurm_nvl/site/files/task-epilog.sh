# TaskEpilog. It runs as the job's owner, after each task of a step and after the batch script.
# The job stays RUNNING until it returns. Slurm takes only one, so the site's own runs from here.
# A configless site lists it as an Epilog too, as that has Slurm send it to the nodes.
[ "${SLURM_SCRIPT_CONTEXT:-}" = epilog_slurmd ] && exit 0
chained=@CHAINED@
noted=@NOTED@
spool=@SPOOL@
case "$spool" in *%h*) spool=${spool%%%h*}$(PATH=@PATH@ hostname -s)${spool#*%h} ;; esac
case "$spool" in *%n*) spool=${spool%%%n*}$SLURMD_NODENAME${spool#*%n} ;; esac
sockets=$spool/${SLURMD_NODENAME}_$SLURM_JOB_ID
script=$sockets.4294967291
# A script that a step has submitted inherits that step's id. The step daemon's title gives it away;
# where /proc hides that, a task is taken for a step's only while the step has a socket.
step=${SLURM_STEP_ID:-none} title= ended=script shield= status=0
{ read -r title <"/proc/$PPID/cmdline"; } 2>/dev/null
case "$title" in *.batch*) step=none ;; esac
for socket in "$sockets.$step" "$sockets.$step".*; do
    [ -S "$socket" ] && ended=task
done
case "${SLURM_JOB_PARTITION:-}" in @PARTITIONS@) ;; *) ended= ;; esac

if [ "$chained" ]; then
    # If the site's takes its time, a job that has finished must not be restarted meanwhile.
    if [ "$ended" = script ]; then
        (
            export PATH=@PATH@
            sleep 0.2 && exec @PYTHON@ -I -c \
                'from slurm_nvl.job.task_epilog import shield; shield()' "$spool" $noted
        ) </dev/null >/dev/null 2>&1 &
        shield=$!
    fi
    "$chained"
    status=$?
fi
finish() {
    [ "$shield" ] && { kill "$shield" && wait "$shield"; } 2>/dev/null
    exit $status
}
[ "$ended" ] || finish
# Only a site with no accounting needs a note of how a step has ended, and only beside the script.
if [ "$ended" = task ]; then
    [ "$noted" ] && [ "${SLURM_LOCALID:-0}" -lt 8 ] && [ -S "$script" ] || finish
    [ "$step,${SLURM_RESTART_COUNT:-0}" != 0,0 ] || finish
fi
export PATH=@PATH@ SLURM_NVL_CONFIG=@CONFIG@
# An array's task that ends within about a second has lost nothing, and there may be thousands. It
# is looked at only if its srun may have been cut off. This script's errors go to the job's file.
if [ "${SLURM_ARRAY_TASK_ID:-}" ] && [ "${SLURM_RESTART_COUNT:-0}" = 0 ] &&
    [ "$(find "$script" -mmin -0.02 2>/dev/null)" ]; then
    errors=/proc/$$/fd/2
    [ -f "$errors" ] && [ -s "$errors" ] || finish
    tail -c 4096 "$errors" 2>/dev/null | grep -aq '^srun: error: Unable to' || finish
fi
# Slurm gives this no time limit. Every wait inside is bounded, and this bounds a fault of ours.
timeout -s KILL $((@GRACE@ + 150)) @PYTHON@ -I -c \
    'from slurm_nvl.job.task_epilog import main; main()' "$spool" $ended $noted \
    </dev/null >/dev/null 2>&1
finish
