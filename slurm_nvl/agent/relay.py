"""The watcher's socket, through which a job has its request for probes sent to all of its nodes.

On some releases of Slurm the job's own sbcast could bring Slurm down (slurm/sbcast.py).
"""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import struct
import threading
import time

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.protocol import ProbeRequest
from slurm_nvl.slurm.own_job import OwnJob

_AT_ONCE = 8  # requests of one user. Further ones are refused, so no one waits for another
_SENT_WITHIN = 5  # seconds from a connection to its request
_LONGEST = 64  # bytes
_PEER = struct.Struct("iII")  # a process, its user and its group


class Relay:
    def __init__(self, path: str, node: str, slurm: OwnJob) -> None:
        self._node, self._slurm = node, slurm
        self._turns = collections.defaultdict[int, threading.Semaphore](
            lambda: threading.Semaphore(_AT_ONCE)
        )
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # the last watcher's
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        os.chmod(path, 0o666)

    def serve_forever(self) -> None:
        while True:
            try:
                asker, _ = self._listener.accept()
            except OSError:  # as when the node has run out of files or memory
                time.sleep(1)
                continue
            peer = asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
            _, user, _ = _PEER.unpack(peer)
            if (turns := self._turns[user]).acquire(blocking=False):
                threading.Thread(target=self._answer, args=[asker, turns], daemon=True).start()
            else:
                asker.close()

    def _answer(self, asker: socket.socket, turns: threading.Semaphore) -> None:
        try:
            with asker, contextlib.suppress(OSError, SlurmError):
                asker.settimeout(_SENT_WITHIN)
                if request := ProbeRequest.named(asker.recv(_LONGEST).decode(errors="replace")):
                    asker.sendall(" ".join(self._nodes_taking(request)).encode())
        finally:
            turns.release()

    def _nodes_taking(self, request: ProbeRequest) -> frozenset[str]:
        """Send the request to its job's nodes, but only if that job runs on this one."""
        job = self._slurm.job(request.job)
        if not (job and job.on_nodes):
            return frozenset()
        components = self._slurm.components(job.het_leader) if job.het_leader else [job]
        if not any(self._node in each.nodes for each in components):
            return frozenset()
        return job.nodes - self._slurm.nodes_refusing_root(job, request)
