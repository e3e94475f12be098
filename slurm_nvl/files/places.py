"""Paths that the parts of the package agree on."""

DEFAULT_CONFIG = "/etc/slurm/nvl.yaml"
CONFIG_VARIABLE = "SLURM_NVL_CONFIG"

# On each compute node. A run of a job is named JOB.START there, by its id and its start time.
CHECKS_FOLDER = "/run/slurm-nvl"
ASKED = "asked"  # anyone may leave a file here that is named for a run, and the watcher then probes
CHECKED = "checked"  # the watcher's answer, by the same name. It is empty unless the node failed
HELD_SUFFIX = ".held"  # on a request that asks for nothing, and says that the run has had its hold
