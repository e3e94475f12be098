"""What the lab needs from the machine, and where it keeps its files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from slurm_nvl.model.errors import LabError

HOME_VARIABLE = "SLURM_NVL_LAB_HOME"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAMESPACES = ("--pid", "--mount", "--net", "--uts", "--ipc")

Progress = Callable[[str], None]

_PACKAGES = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "mount": "mount",
    "env": "coreutils",
    "mkfs.ext4": "e2fsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "mmdebstrap": "mmdebstrap debian-archive-keyring",
}


def home() -> Path:
    """Return the folder of ``roots/`` and ``images/`` (cached Debian systems) and ``labs/``."""
    if named := os.environ.get(HOME_VARIABLE):
        return Path(named).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slurm-nvl"


def program(name: str) -> str:
    """Return the path of a program, or raise a LabError that says how to get it."""
    found = shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")
    if not found:
        raise LabError(f"the lab needs {name}: run 'apt-get install {_PACKAGES[name]}'")
    return found


def check_root() -> None:
    if sys.platform != "linux":
        raise LabError("the lab needs Linux namespaces: use --runtime docker")
    if os.geteuid() != 0:
        raise LabError("the lab needs root to make its namespaces: use sudo, or --runtime docker")


def check_namespaces() -> None:
    check_root()
    probe = [program("unshare"), *NAMESPACES, "--fork", "--mount-proc", "true"]
    result = subprocess.run(probe, capture_output=True, text=True)
    if result.returncode:
        raise LabError(
            f"the lab cannot make its namespaces ({result.stderr.strip()}): it needs "
            "CAP_SYS_ADMIN, so start a container with --privileged"
        )


@contextlib.contextmanager
def locked(path: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Take an exclusive lock for a with block, calling `waiting` first if someone else has it."""
    # Not filelock: scripts/test builds the roots under this lock before any library is installed.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise LabError(
            f"cannot use {path.parent} ({error.strerror}): set {HOME_VARIABLE} to a writable folder"
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    """Delete a folder, unless something is mounted inside it."""
    inside = os.fsencode(path.resolve()) + b"/"
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = line.split()[4].decode("unicode_escape").encode("latin-1")
        if (point + b"/").startswith(inside):
            raise LabError(f"not removing {path}: unmount {os.fsdecode(point)} first")
    if path.exists():
        shutil.rmtree(path)
