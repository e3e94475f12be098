"""Starting a watchdog (job/watchdog.py) for each batch script on this node.

It runs with the rights of the job's owner. The watcher itself reads no job's output, and calls no
one to learn of its jobs.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence

from slurm_nvl.agent.as_owner import start_as
from slurm_nvl.files import processes
from slurm_nvl.job.watched import SCRIPT_HEAD, spans_nodes
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.settings import Config
from slurm_nvl.model.watch import WRAPPED
from slurm_nvl.slurm.stepd import BATCH_STEP, daemon_pid, spool_of, steps_on

_POLL = 1  # seconds, and the least age of a script that is looked at
_MOST_UNASKED = 16  # watchdogs on a node, past which only a job that has asked gets one
_log = logging.getLogger(__name__)


class _Script:
    def __init__(self, job: int, socket: str, spool: str) -> None:
        self._job, self._socket = job, socket
        self._path = os.path.join(spool, f"job{job:05}", "slurm_script")
        self._pid, self._birth = 0, ""
        self.asks = self.spans_nodes = False
        self.watchdog: subprocess.Popen[bytes] | None = None

    def find(self) -> bool:
        """Look for the script's process, and return False until Slurm has started it."""
        if not self._pid:
            for pid in processes.children_by_parent().get(daemon_pid(self._socket), ()):
                variables = processes.environment_of(pid)
                if variables.get("SLURM_JOB_ID") == str(self._job) and not self._pid:
                    with open(self._path, "rb") as script:
                        written = b"--nvl-stall" in script.read(SCRIPT_HEAD)
                    self.asks = written or any(map(variables.get, (WRAPPED, "NVL_STALL")))
                    self.spans_nodes = spans_nodes(variables)
                    self._pid, self._birth = pid, processes.birth_of(pid)
        return bool(self._pid)

    def start_watchdog(self) -> None:
        """Start it as the user that Slurm gave the script to, whoever the script is by now."""
        status = processes.read(self._pid, "status").decode(errors="replace")
        ids = dict(re.findall(r"^(Uid|Gid|Groups):(.*)", status, re.M))
        if processes.birth_of(self._pid) != self._birth or len(ids) < 3:
            return
        user, group = (int(ids[key].split()[0]) for key in ("Uid", "Gid"))
        if user != os.stat(self._path).st_uid:
            return
        words = ["slurm_nvl.job.watchdog", str(self._pid), self._path]
        self.watchdog = start_as(user, group, list(map(int, ids["Groups"].split())), words)


class Watchdogs:
    def __init__(self, nodes: Sequence[str], config: Config, spool: Callable[[], str]) -> None:
        self._nodes, self._learn_after, self._spool = nodes, config.stalls.learn_after, spool
        self._scripts: dict[tuple[str, float], _Script] = {}  # by socket, and when that was made
        self._running: list[subprocess.Popen[bytes]] = []

    def start_forever(self) -> None:
        while True:
            time.sleep(_POLL)
            self._running = [each for each in self._running if each.poll() is None]
            try:
                self._start_those_due()
            except (SlurmError, OSError) as error:
                _log.debug("cannot look for batch scripts: %s", error)

    def _start_those_due(self) -> None:
        scripts = {}
        for node in self._nodes:
            spool = spool_of(node, self._spool())
            for job, step, path in steps_on(node, spool):
                with contextlib.suppress(OSError):  # it has ended meanwhile
                    if step == BATCH_STEP:
                        key = path, os.stat(path).st_mtime
                        scripts[key] = self._scripts.get(key) or _Script(job, path, spool)
                        self._start_if_due(scripts[key], time.time() - key[1])
        self._scripts = scripts

    def _start_if_due(self, script: _Script, age: float) -> None:
        if script.watchdog or age < _POLL or not script.find():
            return
        # A job of several nodes needs one from the start, to tell of a step that has failed.
        is_due = self._learn_after > 0 and (script.spans_nodes or age >= self._learn_after)
        if script.asks or (is_due and len(self._running) < _MOST_UNASKED):
            script.start_watchdog()
            self._running += filter(None, [script.watchdog])
