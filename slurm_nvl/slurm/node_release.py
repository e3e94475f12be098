"""Finds which release of Slurm a step daemon belongs to, asking neither it nor the controller.

Every batch job's exit imports this, so it imports little.
"""

from __future__ import annotations

import contextlib
import functools
import os
from os.path import normpath

from slurm_nvl.files import processes
from slurm_nvl.files.spawn import output_of


def daemon_pid(path: str) -> int:
    """Return the id of the step daemon that listens on a socket, or raise OSError. It is for root.

    Only /proc is read, so this works on any release, and on a daemon that is stopped.
    """
    owners = {0, os.getuid(), os.stat(os.path.dirname(path)).st_uid}
    sockets: dict[str, set[str]] = {}  # by network namespace
    listening = set()
    for pid in processes.all_ids():
        if processes.read(pid, "comm") == b"slurmstepd\n" and _real_user(pid) in owners:
            with contextlib.suppress(OSError):  # it has ended meanwhile
                network = os.readlink(f"/proc/{pid}/ns/net")
                if not sockets.get(network):
                    sockets[network] = _listeners(pid, path)
                if not sockets[network].isdisjoint(_open_files(pid)):
                    listening.add(pid)
    for pid in listening:  # a child that it has just forked has the socket too
        if (stat := processes.stat_of(pid)) and int(stat[1]) not in listening:
            return pid
    raise OSError(f"no step daemon listens on {path}")


def release_of(path: str) -> str:
    """Return the release behind a step daemon's socket, such as "26.05", or raise OSError."""
    made = os.stat(path)
    return _release_of(path, made.st_ino, made.st_mtime_ns)


@functools.lru_cache(4096)
def _release_of(path: str, *identity: int) -> str:
    """Return the release, cached for one socket only: Slurm may be upgraded before the next."""
    program = next(filter(os.path.isfile, _programs(path)), "scontrol")
    installed = os.stat(program) if os.path.isabs(program) else None
    return _release_printed_by(program, installed and (installed.st_ino, installed.st_ctime_ns))


def _programs(path: str) -> list[str]:
    """List programs that can name the release, the surest first. slurmstepd itself cannot.

    Only root may see which file a step daemon runs. Others go by the slurmd beside the commands.
    """
    found = []
    if not os.geteuid():
        with contextlib.suppress(OSError):
            folder, name = os.path.split(os.readlink(f"/proc/{daemon_pid(path)}/exe"))
            if name.removesuffix(" (deleted)") == "slurmstepd":
                found.append(f"{folder}/slurmd")
    for folder in os.get_exec_path():
        if os.path.isfile(scontrol := os.path.abspath(f"{folder}/scontrol")):
            prefix = os.path.dirname(os.path.dirname(os.path.realpath(scontrol)))
            return [*found, f"{prefix}/sbin/slurmd", scontrol]
    return found


@functools.lru_cache(8)
def _release_printed_by(program: str, identity: object) -> str:
    words = (output_of([program, "-V"]) or "").split()  # slurm 26.05.5
    if len(words) < 2:
        raise OSError(f"{program} does not name its release")
    return ".".join(words[1].split(".")[:2])


def _real_user(pid: int) -> int | None:
    words = processes.read(pid, "status").partition(b"\nUid:")[2].split()
    return int(words[0]) if words else None


def _listeners(pid: int, path: str) -> set[str]:
    """Return the sockets of that name in a process's network, as its open files would show them."""
    table = os.fsdecode(processes.read(pid, "net/unix"))
    rows = (line.split(maxsplit=7) for line in table.splitlines())
    named = (row for row in rows if len(row) == 8)
    return {f"socket:[{row[6]}]" for row in named if normpath(row[7]) == normpath(path)}


def _open_files(pid: int) -> set[str]:
    found = set()
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            found.add(os.readlink(f"/proc/{pid}/fd/{number}"))
    return found
