"""How many more bytes a folder can take before its job would suffer."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


class Room:
    def __init__(self, folder: str) -> None:
        self._folder, device = folder, os.stat(folder).st_dev
        mounted = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
        self._is_memory = bool(re.search(mounted, _read(Path("/proc/self/mountinfo")), re.M))
        own = re.search("^0::/(.*)", _read(Path("/proc/self/cgroup")), re.M)
        self._cgroups = [Path(own[1]), *Path(own[1]).parents] if own else []

    def free(self) -> int:
        """Return the free bytes. In memory, the node's and the job's limit count too."""
        free = [shutil.disk_usage(self._folder).free]
        if self._is_memory:
            free.append(1024 * _number(_read(Path("/proc/meminfo")), "MemAvailable:"))
            for cgroup in self._cgroups:
                with contextlib.suppress(ValueError):  # it has no limit
                    free.append(left_in_cgroup(_CGROUPS / cgroup))
        return min(free)


def left_in_cgroup(cgroup: Path) -> int:
    """Return the bytes up to its memory limit. Its cache of files counts as free."""
    limit, used = (int(_read(cgroup / f"memory.{name}")) for name in ("max", "current"))
    uses = _read(cgroup / "memory.stat")
    return limit - used + _number(uses, "active_file") + _number(uses, "inactive_file")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(text: str, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", text, re.M)
    return int(found[1]) if found else 0
