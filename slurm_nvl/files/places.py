"""Paths that the parts of the package agree on."""

import os

DEFAULT_CONFIG = "/etc/slurm/nvl.yaml"
CONFIG_VARIABLE = "SLURM_NVL_CONFIG"

# Configless Slurm sends its nodes the files that slurm.conf includes, and no file of a kind that it
# does not know. So nvl.yaml travels in an included file, with a "#" before each of its lines.
SHIPPED_CONFIG = "nvl-settings.conf"
SHIPPED_FOLDER = "/run/slurm/conf"  # where slurmd and sackd show what they were sent

CHECKS_FOLDER = "/run/slurm-nvl"  # on each compute node; see checks.py
KEPT = "kept"  # in there: a registration for each kept folder on the node (job/keep/tenancy.py)
STOPPED = "stopped"  # in there: the processes that the watcher has stopped while it is cut off


def found_config() -> str | None:
    """This machine's config, for a command that was not given one."""
    places = [DEFAULT_CONFIG, f"{SHIPPED_FOLDER}/{SHIPPED_CONFIG}"]
    if folder := os.path.dirname(os.environ.get("SLURM_CONF", "")):
        names = (os.path.basename(DEFAULT_CONFIG), SHIPPED_CONFIG)
        places[:0] = [os.path.join(folder, name) for name in names]
    return next(filter(os.path.lexists, places), None)
