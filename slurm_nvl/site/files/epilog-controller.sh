# EpilogSlurmctld, for a site that runs the daemon from cron: start a recovery without waiting for it.
# Slurm gives SLURM_CONF only to some of its scripts. This one was written beside that file.
[ "${SLURM_CONF:-}" ] || [ ! -e "${0%/*}/slurm.conf" ] || export SLURM_CONF="${0%/*}/slurm.conf"
timeout -s KILL 10 @PYTHON@ -m slurm_nvl.daemon.controller_epilog @GRACE@
exit 0
