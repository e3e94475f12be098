"""Logs with one event a line, whatever text the event contains."""

from __future__ import annotations

import json
import logging
import time


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"{self.formatTime(record)} {record.getMessage()}")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        event = {"time": f"{stamp}.{int(record.msecs):03}Z", "level": record.levelname.lower()}
        return json.dumps(event | {"message": record.getMessage()} | getattr(record, "event", {}))


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def start_logging(form: str, handler: logging.Handler | None = None) -> None:
    """Send the log to `handler`, or else to standard error, as "text" or "json"."""
    handler = handler or logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
