"""Running one of Slurm's commands without the subprocess module.

That takes longer to import than such a command does to run, and every batch job's exit needs this.
"""

from __future__ import annotations

import os
import select
import time

_SIGKILL = 9


def output_of(command: list[str], limit: float = 30) -> str | None:
    """Return what the command prints, or None if it fails or takes over `limit` seconds.

    It gets none of a job's variables, which would alter it, and prints times as numbers.
    """
    kept = ("PATH", "SLURM_CONF", "SLURM_CONF_SERVER")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment["SLURM_TIME_FORMAT"] = "%s"
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        try:
            to_pipe = [(os.POSIX_SPAWN_DUP2, writing, 1)]
            child = os.posix_spawnp(command[0], command, environment, file_actions=to_pipe)
        except OSError:
            return None
        finally:
            os.close(writing)
        data, deadline, waiting = b"", time.monotonic() + limit, select.poll()
        waiting.register(pipe)
        while waiting.poll(1000 * max(deadline - time.monotonic(), 0)):
            if not (more := pipe.read(2**16)):
                break
            data += more
        else:
            os.kill(child, _SIGKILL)
    return None if os.waitpid(child, 0)[1] else data.decode(errors="replace")
