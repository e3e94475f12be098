# EpilogSlurmctld, for a site that runs the daemon from cron: start a recovery without waiting for it.
[ -z "$several" ] || { [ "$status" -gt 1 ] && [ "$ran" -lt 3 ]; } && exit 0
# Slurm gives SLURM_CONF only to some of its scripts. This one was written beside that file.
[ "${SLURM_CONF:-}" ] || [ ! -e "${0%/*}/slurm.conf" ] || export SLURM_CONF="${0%/*}/slurm.conf"
cd / && timeout -s KILL 10 @PYTHON@ -m slurm_nvl.daemon.hook --wake </dev/null >/dev/null 2>&1
exit 0
