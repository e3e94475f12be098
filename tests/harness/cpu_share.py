"""An equal share of the CPU for each test that runs at the same time.

Linux shares the CPU out by session, and each slurmd, step daemon and watcher has its own. So while
one lab boots three racks, another's daemon gets one share in a hundred, and can miss the few
seconds for which a failed job is held.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CONTROLLER = Path("/sys/fs/cgroup/cpu")  # of cgroup v1, where a group may also have processes


@contextlib.contextmanager
def own_share() -> Iterator[None]:
    """Keep this process, and all that it starts, in a cgroup of its own below its present one."""
    listed = re.search(r":cpu(?:,\w+)*:/(.*)", Path("/proc/self/cgroup").read_text())
    if not (listed and os.access(present := _CONTROLLER / listed[1], os.W_OK)):
        yield
        return
    own = present / f"slurm-nvl-tests-{os.getpid()}"
    own.mkdir(exist_ok=True)
    (own / "cgroup.procs").write_text(str(os.getpid()))
    try:
        yield
    finally:
        (present / "cgroup.procs").write_text(str(os.getpid()))
        with contextlib.suppress(OSError):  # a process may still be ending
            own.rmdir()
