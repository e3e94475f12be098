"""Reading the hints of model/hints.py that are numbers. lua/hints.lua does the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from slurm_nvl.model.errors import UsageError, suggest
from slurm_nvl.model.exhaustive import unreachable
from slurm_nvl.model.hints import HINTS, MAX_GPUS, MAX_STANDBY, SIGNALS, TO_SCRIPT, Hint, Kind

Hints = dict[str, int]  # by name, without "--nvl-"; a switch is 1 or 0

_TRUTH = {"1": 1, "yes": 1, "true": 1, "on": 1, "0": 0, "no": 0, "false": 0, "off": 0}


def read_flag(word: str, following: Iterator[str]) -> Hints:
    flag, equals, value = word.partition("=")
    hint = HINTS.get(flag.removeprefix("--nvl-"))
    if not hint or hint.flag != flag:
        known = [*(each.flag for each in HINTS.values()), "--nvl-explain"]
        raise UsageError(f"{flag!r} is not a hint: {suggest(flag, known)}")
    if not equals:
        value = "1" if hint.kind is Kind.SWITCH else next(following, "")
    return {hint.name: _value(hint, value, flag)}


def from_environment(environment: Mapping[str, str]) -> Hints:
    return {
        hint.name: _value(hint, text, hint.variable)
        for hint in HINTS.values()
        if not hint.is_text and (text := environment.get(hint.variable))
    }


def misspelled_variables(environment: Mapping[str, str]) -> list[str]:
    """Return a notice for each unknown NVL_ variable. It is no error: others use the prefix too."""
    known = [hint.variable for hint in HINTS.values()]
    odd = sorted(name for name in environment if name[:4] == "NVL_" and name not in known)
    return [f"{name!r} is not a hint, and is ignored: {suggest(name, known)}" for name in odd]


def _value(hint: Hint, text: str, spelled: str) -> int:
    text = text.strip().lower()
    count = int(text) if text.isascii() and text.isdigit() and len(text) < 9 else -1
    value: int | None
    match hint.kind:
        case Kind.GPUS:
            value = count if 0 < count <= MAX_GPUS else None
            fix = f"give a number of GPUs from 1 to {MAX_GPUS}"
        case Kind.NODES:
            value = count if 0 <= count <= MAX_STANDBY else None
            fix = "give a number of nodes, such as 1"
        case Kind.SWITCH:
            value, fix = _TRUTH.get(text), "use 1 or 0"
        case Kind.SIGNAL:
            value, fix = _signal(text), "give a signal such as USR2 or B:USR1, or none"
        case Kind.DURATION | Kind.PATTERN | Kind.PATH | Kind.FOLDER:
            # With a value, model/watch.py has taken it.
            raise UsageError(f"{spelled} needs a value")
        case _:
            unreachable(hint.kind)
    if value is None:
        raise UsageError(f"{spelled} is {text!r}: {fix}")
    return value


def _signal(text: str) -> int | None:
    plain = text.removeprefix("b:")
    number = SIGNALS.get(plain.removeprefix("sig"))
    return number + TO_SCRIPT if number and plain != text else number
