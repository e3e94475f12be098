"""Process 1 of a new lab: builds its file system, moves into it, and becomes its init.

The cached root is mounted read-only and everything writable is in memory, so labs share one
root, and all mounts vanish with the namespace.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import slurm_nvl
from slurm_nvl.lab import host, layout, site_build

_EMPTY = ("tmp", "run", "home", "root", "opt", "usr/local", "var", "dev", "etc")
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9)}
_DEVICES |= {"tty": (5, 0)} | {f"nvidia{n}": (1, 3) for n in range(layout.SHAPE.gpus_per_node)}
_LINKS = {
    "dev/fd": "/proc/self/fd",
    "dev/stdin": "/proc/self/fd/0",
    "dev/stdout": "/proc/self/fd/1",
    "dev/stderr": "/proc/self/fd/2",
    "dev/ptmx": "pts/ptmx",
    "var/run": "/run",
}


def _mount(*arguments: object) -> None:
    subprocess.run([host.program("mount"), "--no-mtab", *map(str, arguments)], check=True)


def _mount_read_only(source: Path, target: Path) -> None:
    _mount("--bind", source, target)
    _mount("-o", "remount,bind,ro", target)


def _assemble(root: Path, top: Path) -> None:
    _mount("-t", "tmpfs", "-o", "mode=755", "lab", top)
    for entry in root.iterdir():
        if entry.is_symlink():
            (top / entry.name).symlink_to(entry.readlink())
        else:
            (top / entry.name).mkdir()
    _mount_read_only(root / "usr", top / "usr")
    for name in _EMPTY:
        _mount("-t", "tmpfs", "-o", f"mode={1777 if name == 'tmp' else 755}", "lab", top / name)
    subprocess.run(["cp", "-a", f"{root}/etc/.", top / "etc"], check=True)
    for name in ("dev/pts", "dev/shm", "var/tmp"):
        (top / name).mkdir()
        (top / name).chmod(0o1777)
    _mount("-t", "proc", "proc", top / "proc")
    _mount("-t", "sysfs", "-o", "ro", "sysfs", top / "sys")
    _mount("-t", "tmpfs", "-o", "ro", "lab", top / "sys/fs/cgroup")  # which crun insists on
    _mount("-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", top / "dev/pts")
    for name, number in _DEVICES.items():
        os.mknod(top / "dev" / name, stat.S_IFCHR, os.makedev(*number))
        (top / "dev" / name).chmod(0o666)
    for name, target in _LINKS.items():
        (top / name).symlink_to(target)


def _copy_package(root: Path, top: Path) -> None:
    """Copy the package in, compiled by the root's Python.

    Compiling is a third of a small lab's boot, so the result is kept beside the root.
    """
    source, code = Path(slurm_nvl.__file__).parent, top / layout.CODE_DIR.relative_to("/")
    files = sorted(p for p in source.rglob("*") if p.is_file() and p.parent.name != "__pycache__")
    version = repr([(str(path), path.stat().st_mtime_ns) for path in files])
    kept = root.with_name(f"{root.name}.{hashlib.sha256(version.encode()).hexdigest()[:12]}.tar")
    code.mkdir()
    with contextlib.suppress(FileNotFoundError), open(kept, "rb") as packed:
        subprocess.run(["tar", "-x"], stdin=packed, cwd=code, check=True)
        return
    shutil.copytree(source, code / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["chmod", "-R", "u=rwX,go=rX", code], check=True)
    compiling = ["/usr/bin/python3", "-m", "compileall", "-q", str(layout.CODE_DIR)]
    subprocess.run(compiling, env={}, preexec_fn=lambda: os.chroot(top), cwd=top, check=True)
    draft = top.with_name("package.tar")
    subprocess.run(["tar", "-cf", draft, source.name], cwd=code, check=True)
    with contextlib.suppress(OSError):  # the roots may be read-only, or on another disk
        for earlier in root.parent.glob(f"{root.name}.*.tar"):
            earlier.unlink(missing_ok=True)
        draft.replace(kept)


def _copy_spec(folder: Path, top: Path) -> None:
    spec = top / layout.SPEC_FILE.relative_to("/")
    spec.parent.mkdir()
    shutil.copy(folder / spec.name, spec)


def _add_site_build(spec: layout.Spec, top: Path) -> None:
    prefix, mounted = Path(spec.slurm_from), top / site_build.MOUNT.relative_to("/")
    mounted.mkdir()
    _mount_read_only(prefix, mounted)
    site_build.link(spec, top)
    for name in site_build.programs(prefix):
        # Debian's daemons are links, by way of /etc/alternatives, to names that end in -wlm.
        for debians in (top / "usr" / name, top / "usr" / f"{name}-wlm"):
            if not debians.is_symlink() and debians.exists():
                _mount_read_only(prefix / name, debians)


def main(root: Path, folder: Path) -> None:
    if os.getpid() != 1:
        sys.exit("this runs only as the first process of a lab's namespaces")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.umask(0o022)
    top = folder / "top"
    _assemble(root, top)
    _copy_package(root, top)
    _copy_spec(folder, top)
    spec = layout.Spec.load(folder / layout.SPEC_FILE.name)
    if spec.production:
        (top / layout.SCRATCH.name).mkdir()  # for each node to mount its own on
    if spec.slurm_from:
        _add_site_build(spec, top)
    _mount("-o", "remount,bind,ro", top)
    # Linux gives no user namespace to a process whose root is not that of its mount namespace.
    os.chdir(top)
    _mount("--move", top, "/")
    os.chroot(".")
    os.execve("/usr/bin/tini", layout.BOOT, layout.ENVIRONMENT)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
