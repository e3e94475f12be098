"""Starting one of our modules with no more than the rights of a job's owner."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence

from slurm_nvl.files.places import CONFIG_VARIABLE

_PASSED_ON = ("PATH", "SLURM_CONF", "SLURM_CONF_SERVER", CONFIG_VARIABLE)


def start_as(
    user: int, group: int, groups: Sequence[int], words: Sequence[str]
) -> subprocess.Popen[bytes]:
    """`words` are the module's name and its arguments."""
    return subprocess.Popen(
        [sys.executable, "-I", "-m", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        user=user,
        group=group,
        extra_groups=groups,
    )
