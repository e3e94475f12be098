"""Alerts for the site. Problems that arise together are sent as one alert, in the background."""

from __future__ import annotations

import json
import logging
import shlex
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.files.programs import run_logged
from slurm_nvl.files.state import StateFile
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.settings import AlertSettings

FILE_NAME = "alerts.json"

# A program of its own, which is killed at the time limit. A socket's own limit covers neither name
# lookups nor an answer that arrives a byte at a time.
_POST = Path(__file__).parents[1] / "files" / "post.py"
_MOST_KEPT = 200  # problems that wait for a receiver that is down; the oldest are dropped
_SHORTEST_RETRY = 5  # seconds, where alerts.gap is less
_log = logging.getLogger(__name__)


@dataclass
class _Sent:
    keys: list[str] = field(default_factory=list)  # of the problems that were sent and still exist
    at: int = 0
    undelivered: dict[str, list[str]] = field(default_factory=dict)  # texts, by receiver


class Alerter:
    def __init__(self, settings: AlertSettings, folder: Path) -> None:
        self._settings, self._file = settings, StateFile(folder / FILE_NAME, _Sent, only_times=True)
        self._commands = (
            {"the alert command": shlex.split(settings.command)} if settings.command else {}
        )
        if settings.webhook:
            self._commands["the webhook"] = [sys.executable, str(_POST), settings.webhook]
        self._sent: _Sent | None = None
        self._gathering_since: float | None = None
        self._sending: set[str] = set()  # receivers
        self._lock = threading.Lock()  # the threads that send write the file too

    def update(self, holding: Mapping[str, str], now: float) -> bool:
        """Alert on new problems, each under a stable key. Return whether one is being gathered."""
        if not self._commands:
            return False
        with self._lock:
            sent = self._sent = self._sent or self._file.load()
            sent.keys = [key for key in sent.keys if key in holding]
            new = [key for key in holding if key not in sent.keys]
            waited, gap = now - sent.at, self._settings.gap
            if not new or 0 <= waited < gap:
                self._gathering_since = None
                if not 0 <= waited < max(gap, _SHORTEST_RETRY):
                    self._send(sent, [], now)
            elif self._gathering_since is None:
                self._gathering_since = now
            elif now - self._gathering_since >= self._settings.gather:
                sent.keys, self._gathering_since = sent.keys + new, None
                self._send(sent, [holding[key] for key in new], now)
            self._file.save(sent)
        return self._gathering_since is not None

    def _send(self, sent: _Sent, new: list[str], now: float) -> None:
        """Send each receiver the new texts, with any that it has not yet taken."""
        for receiver in self._commands:
            if texts := [*sent.undelivered.get(receiver, ()), *new][-_MOST_KEPT:]:
                sent.undelivered[receiver], sent.at = texts, int(now)
                if receiver not in self._sending:
                    self._sending.add(receiver)
                    threading.Thread(target=self._deliver, args=(sent, receiver, texts)).start()

    def _deliver(self, sent: _Sent, receiver: str, texts: list[str]) -> None:
        _log.info("sending an alert to %s: %s", receiver, "; ".join(texts))
        body = json.dumps({"text": "\n".join(["slurm-nvl:", *texts]), "alerts": texts})
        command = {receiver: self._commands[receiver]}
        delivered = run_logged(command, self._settings.timeout, body + "\n")
        with self._lock:
            self._sending.discard(receiver)
            if delivered:
                waiting = sent.undelivered[receiver]
                sent.undelivered[receiver] = [text for text in waiting if text not in texts]
                try:
                    self._file.save(sent)
                except FileError as error:
                    _log.warning("%s", error)
