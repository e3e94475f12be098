"""Alerts for the site. Problems that arise together are sent as one alert, in the background."""

from __future__ import annotations

import json
import logging
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.files.programs import run_in_background
from slurm_nvl.files.state import StateFile
from slurm_nvl.model.settings import AlertSettings

FILE_NAME = "alerts.json"

# A program of its own, which is killed at the time limit. A socket's own limit covers neither name
# lookups nor an answer that arrives a byte at a time.
_POST = Path(__file__).parents[1] / "files" / "post.py"
_log = logging.getLogger(__name__)


@dataclass
class _Sent:
    keys: list[str] = field(default_factory=list)  # of the problems that were sent and still exist
    at: int = 0


class Alerter:
    def __init__(self, settings: AlertSettings, folder: Path) -> None:
        self._settings, self._file = settings, StateFile(folder / FILE_NAME, _Sent)
        self._commands = (
            {"the alert command": shlex.split(settings.command)} if settings.command else {}
        )
        if settings.webhook:
            self._commands["the webhook"] = [sys.executable, str(_POST), settings.webhook]
        self._sent: _Sent | None = None
        self._gathering_since: float | None = None

    def update(self, holding: Mapping[str, str], now: float) -> bool:
        """Takes the current problems, each under a stable key. True while an alert is pending."""
        if not self._commands:
            return False
        sent = self._sent = self._sent or self._file.load()
        sent.keys = [key for key in sent.keys if key in holding]
        new = [key for key in holding if key not in sent.keys]
        if not new or 0 <= now - sent.at < self._settings.gap:
            self._gathering_since = None
        elif self._gathering_since is None:
            self._gathering_since = now
        elif now - self._gathering_since >= self._settings.gather:
            self._send([holding[key] for key in new])
            sent.keys, sent.at, self._gathering_since = sent.keys + new, int(now), None
        self._file.save(sent)
        return self._gathering_since is not None

    def _send(self, texts: list[str]) -> None:
        _log.info("sending an alert: %s", "; ".join(texts))
        body = json.dumps({"text": "\n".join(["slurm-nvl:", *texts]), "alerts": texts})
        run_in_background(self._commands, self._settings.timeout, body + "\n")
