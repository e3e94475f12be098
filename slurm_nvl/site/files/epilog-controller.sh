# EpilogSlurmctld, for a site that runs the daemon from cron: start a recovery without waiting for it.
[ -z "$several" ] || { [ "$status" -gt 1 ] && [ "$ran" -lt 3 ]; } && exit 0
cd / && timeout -s KILL 10 @PYTHON@ -m slurm_nvl.daemon.hook --wake </dev/null >/dev/null 2>&1
exit 0
