"""Paths that the parts of the package agree on."""

import os

DEFAULT_CONFIG = "/etc/slurm/nvl.yaml"
CONFIG_VARIABLE = "SLURM_NVL_CONFIG"

# Configless Slurm sends its nodes the files that slurm.conf includes, and no file of a kind that it
# does not know. So nvl.yaml travels in an included file, with a "#" before each of its lines.
SHIPPED_CONFIG = "nvl-settings.conf"
SHIPPED_FOLDER = "/run/slurm/conf"  # where slurmd and sackd show what they were sent

# On each compute node. A run of a job is named JOB.START there, by its id and its start time.
CHECKS_FOLDER = "/run/slurm-nvl"
ASKED = "asked"  # anyone may leave a file here that is named for a run, and the watcher then probes
CHECKED = "checked"  # the watcher's answer, by the same name. It is empty unless the node failed
# A link to ASKED by the same name, for as long as the watcher knows of nothing wrong with the node.
# So by copying a file through it, a job learns of all its nodes without asking the controller.
CLEAR = "clear"
STOPPED = "stopped"  # lists the processes that the watcher has stopped while the node is cut off
HELD_SUFFIX = ".held"  # on a request that asks for nothing, and says that the run has had its hold


def failed_step_mark(job: str, restarts: str) -> str:
    """On the script's node. It tells the script's TaskEpilog that nvl-srun has not succeeded."""
    return f"/tmp/slurm-nvl-{job}.{restarts}.step-failed"


def last_step_note(job: str, restarts: str) -> str:
    """On the script's node, where Slurm has no accounting: a step's number, and 1 if it failed."""
    return f"/tmp/slurm-nvl-{job}.{restarts}.last-step"


def found_config() -> str | None:
    """This machine's config, for a command that was not given one."""
    places = [DEFAULT_CONFIG, f"{SHIPPED_FOLDER}/{SHIPPED_CONFIG}"]
    if folder := os.path.dirname(os.environ.get("SLURM_CONF", "")):
        names = (os.path.basename(DEFAULT_CONFIG), SHIPPED_CONFIG)
        places[:0] = [os.path.join(folder, name) for name in names]
    return next(filter(os.path.lexists, places), None)
