"""Every error that this package raises on purpose. Each message is fit to show to a user."""

from __future__ import annotations

from collections.abc import Iterable


class NvlError(Exception):
    """The base class of all our errors."""

    exit_status = 1


class UsageError(NvlError):
    """A command line that cannot be understood."""

    exit_status = 2


class FileError(NvlError):
    """A file that cannot be read, understood or written."""

    def __init__(self, path: object, problem: str, line: int | None = None) -> None:
        super().__init__(f"{path}:{line}: {problem}" if line else f"{path}: {problem}")
        self.path = str(path)
        self.line = line


class HostlistError(NvlError):
    """A node list that is not in Slurm's syntax."""


class Refused(NvlError):
    """A job request that would cut a group across racks or leave a rack without headroom."""

    def __init__(self, why: str, fixes: Iterable[list[str]] = ()) -> None:
        super().__init__(why)
        self.fixes = list(fixes)  # each is options that, added to the request, may make it pass


class SlurmError(NvlError):
    """A Slurm command that failed, timed out or printed something unreadable."""


class NoAnswer(SlurmError):
    """The controller was not reached, or did not answer. It has not refused anything."""


class Denied(SlurmError):
    """Slurm does not let this user see or do that."""


class JobStarted(SlurmError):
    """Slurm refused a change that only a waiting job can have."""


class JobEnded(SlurmError):
    """Slurm refused something because the job has ended, or it no longer knows the job."""


class Outdated(NvlError):
    """An action that was not taken, because the cluster changed after it was planned."""


class TopologyError(NvlError):
    """A topology that is not safe to install, or that the controller did not take."""


class JournalError(NvlError):
    """The daemon's state directory or journal cannot be used."""


class LabError(NvlError):
    """The lab cannot do what was asked."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The second half of an "unknown X" message: the nearest known word, or all of them."""
    import difflib  # only paid for on a mistake

    choices = {choice.lower(): choice for choice in sorted(known)}
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {choices[nearest[0]]!r}?"
    return f"use one of {', '.join(choices.values())}"
