"""The hints that are text: how a job's progress is watched, and where its kept folder is.

They do not go to the controller with the others. They are read on the script's node, from the job's
variables and its script. The wrappers import this at every start.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.hints import HINTS, Kind

NAMES = tuple(name for name, hint in HINTS.items() if hint.is_text)
# The wrapper's last word on all of them, as JSON. It names the host that the job was submitted
# from, so that a job which this one submits does not inherit it.
WRAPPED = "SLURM_NVL_WATCH"

Flags = dict[str, str]  # by name, without "--nvl-"

_LONGEST_TEXT = 1000
_LEAST_STALL = 5  # seconds
_OFF = ("0", "off", "none")
# A comment, or a flag with its value. lua/hints.lua skips the same.
_IN_A_LINE = rf"""#.*|--nvl-({"|".join(NAMES)})(?:=|\s+)(?:"([^"]*)"|'([^']*)'|([^\s#]+))"""


class Watch(NamedTuple):
    stall: float = 0  # seconds; 0: its rhythm is learned
    startup: float | None = None  # None: the site's, which ends early once the job is under way
    progress: str = ""  # a regular expression
    heartbeat: str = ""  # a path
    auto: bool = False  # it is restarted by its rhythm

    @property
    def restarts(self) -> bool:
        """Whether its owner has asked for a restart when it hangs."""
        return bool(self.stall or self.auto)

    @classmethod
    def of(cls, flags: Flags) -> "Watch":
        startup = _seconds(flags["startup"]) if "startup" in flags else None
        auto = _is_auto("stall", given := flags.get("stall", "0"))
        stall = 0 if auto else _seconds(given)
        return cls(stall, startup, flags.get("progress", ""), flags.get("heartbeat", ""), auto)


def checked(name: str, text: str, spelled: str) -> Flags:
    """Return the flag with this value, or raise UsageError. `spelled` is what the user typed."""
    try:
        if not text or len(text) > _LONGEST_TEXT:
            raise ValueError(f"give it a value of 1 to {_LONGEST_TEXT} characters")
        if _is_auto(name, text):
            pass
        elif HINTS[name].kind is Kind.PATTERN:
            re.compile(text)
        elif HINTS[name].kind is Kind.FOLDER and not (text[0] == "/" or text.lower() in _OFF):
            raise ValueError(
                f"{text[:40]!r} is not a whole path: give one such as /dev/shm, or none"
            )
        elif HINTS[name].kind is Kind.DURATION and 0 < _seconds(text) < _LEAST_STALL:
            raise ValueError(f"{text!r} is too short: give {_LEAST_STALL}s or more")
    except ValueError as error:
        raise UsageError(f"{spelled}: {error}") from None
    except (re.error, RecursionError, OverflowError) as error:
        problem = f"{text[:40]!r} is not a regular expression ({error})"
        raise UsageError(f"{spelled}: {problem}: write one such as 'step [0-9]+'") from None
    return {name: text}


def kept_under(flags: Flags) -> str:
    """Return the folder that --nvl-keep names, or ""."""
    return given if (given := flags.get("keep", "")).startswith("/") else ""


def from_variables(environment: Mapping[str, str]) -> Flags:
    flags: Flags = {}
    for name in NAMES:
        if text := environment.get(HINTS[name].variable):
            flags |= checked(name, text, HINTS[name].variable)
    return flags


def take_from_line(text: str) -> tuple[Flags, str]:
    """Return the text hints on a #NVL line, whose values may be quoted, and the line's rest."""
    flags: Flags = {}

    def take(found: re.Match[str]) -> str:
        if name := found[1]:
            flags.update(checked(name, found[2] or found[3] or found[4] or "", f"--nvl-{name}"))
        return " "

    return flags, re.sub(_IN_A_LINE, take, text)


def _is_auto(name: str, text: str) -> bool:
    return name == "stall" and text.strip().lower() == "auto"


def _seconds(text: str) -> float:
    from slurm_nvl.model.spans import read_span

    return 0 if text.strip().lower() in _OFF else read_span(text)
