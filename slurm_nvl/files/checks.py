"""A node's folder for probes: requests from anyone in `asked`, the watcher's answers in `checked`.

Both are named as the ProbeRequest is. Hooks import this at a job's end, so it does without pathlib.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time

from slurm_nvl.files.places import CHECKS_FOLDER
from slurm_nvl.model.protocol import ProbeAnswer, ProbeRequest

_RECENT = 60  # seconds
_MOST_FILES = 200  # requests that are read at a time, and answers that are kept


class ChecksFolder:
    def __init__(self, path: str = CHECKS_FOLDER) -> None:
        self._path = path
        self.asked, self._checked = os.path.join(path, "asked"), os.path.join(path, "checked")
        self.relay = os.path.join(path, "relay")  # the socket of agent/relay.py

    # For a job and the Epilog

    @property
    def has_a_watcher(self) -> bool:
        """Whether a watcher has run since the node booted. A job's container may hide that."""
        return os.path.isdir(self.asked)

    def path_of(self, request: ProbeRequest) -> str:
        return os.path.join(self.asked, str(request))

    def ask(self, request: ProbeRequest) -> None:
        """Leave the request. Anyone may write to the folder, so no existing file is opened."""
        with contextlib.suppress(OSError):
            os.close(os.open(self.path_of(request), os.O_CREAT | os.O_EXCL, 0o600))

    def pass_on(self, request: ProbeRequest, limit: float) -> frozenset[str]:
        """Have the watcher send the request to the job's nodes, and return those that took it."""
        import socket  # which the Epilog does without

        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as watcher:
            watcher.settimeout(limit)
            watcher.connect(self.relay)
            watcher.sendall(str(request).encode())
            with watcher.makefile(encoding="utf-8") as answer:
                return frozenset(answer.read().split())
        return frozenset()

    def is_untaken(self, request: ProbeRequest) -> bool:
        return os.path.lexists(self.path_of(request))

    def answer_to(self, request: ProbeRequest) -> ProbeAnswer | None:
        try:
            found = os.stat(os.path.join(self._checked, str(request)))
        except OSError:
            return None
        return ProbeAnswer(failed=found.st_size > 0, at=found.st_mtime)

    def recent_failures(self) -> int:
        """Return the number of failed jobs for which this node was probed in the last minute."""
        return sum(time.time() - at < _RECENT for at, _ in self._answers())

    # For the watcher, and for the Epilog of a node that has none

    def open_to_requests(self) -> None:
        for path, mode in ((self._path, 0o755), (self._checked, 0o755), (self.asked, 0o1733)):
            os.makedirs(path, exist_ok=True)
            os.chmod(path, mode)

    def take_requests(self) -> set[ProbeRequest]:
        """Remove the files that have been left, and return the requests among them."""
        with os.scandir(self.asked) as entries:
            names = [entry.name for entry in itertools.islice(entries, _MOST_FILES)]
        requests = set()
        for name in names:
            path = os.path.join(self.asked, name)
            with contextlib.suppress(OSError):
                try:
                    os.unlink(path)
                except IsADirectoryError:  # enough of them would hide every request
                    os.rename(path, os.path.join(self._path, f"stray-{time.time_ns()}"))
                    continue
                if request := ProbeRequest.named(name):
                    requests.add(request)
        return requests

    def answer(self, requests: set[ProbeRequest], failed: bool) -> None:
        """Answer each request with a file, which is empty unless the node has failed."""
        os.makedirs(self._checked, exist_ok=True)
        for request in requests:
            # Renamed into place, so that a failed node's answer is never seen empty.
            draft = os.path.join(self._checked, f".{request}")
            with open(draft, "w") as file:
                file.write("failed" if failed else "")
            os.replace(draft, os.path.join(self._checked, str(request)))
        if len(answers := self._answers()) > 2 * _MOST_FILES:
            for _, path in sorted(answers)[:-_MOST_FILES]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)

    def _answers(self) -> list[tuple[float, str]]:
        """Return the time and the path of each answer."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self._checked) as entries:
            for entry in entries:
                if entry.name[0] != ".":
                    with contextlib.suppress(FileNotFoundError):
                        found.append((entry.stat().st_mtime, entry.path))
        return found
