# EpilogSlurmctld: fence the job's nodes, and start a recovery if no daemon is running.
export SLURM_NVL_CONFIG=@CONFIG@
cd / && timeout -s KILL 10 @PYTHON@ -m slurm_nvl.daemon.hook </dev/null >/dev/null 2>&1
exit 0
