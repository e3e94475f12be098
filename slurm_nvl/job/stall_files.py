"""The files of a watchdog: its progress record, and the evidence of each stall."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path

from slurm_nvl.files.state import StateFile
from slurm_nvl.job import evidence
from slurm_nvl.job.record_place import beside_output, in_home
from slurm_nvl.model.errors import FileError, NvlError
from slurm_nvl.model.evidence import Evidence
from slurm_nvl.model.progress_record import ProgressRecord, Stall
from slurm_nvl.policy.culprit import Finding
from slurm_nvl.policy.progress import Progress

_MOST_STALLS = 20  # that the record keeps


class StallFiles:
    def __init__(self, job_id: str, run: int, output: Path, has_flags: bool) -> None:
        """Take over the stalls of earlier runs, from either place. `output` is a folder."""
        self._job_id, self._has_flags = job_id, has_flags
        self.record, beside = ProgressRecord(run), beside_output(job_id, output)
        self._path = beside if has_flags else in_home(job_id, output, os.getuid())
        for path in filter(None, (self._path, beside)):
            with contextlib.suppress(OSError, ValueError, NvlError):
                stalls = self.record.stalls or StateFile(path, ProgressRecord).peek().stalls
                self.record.stalls = stalls

    def save(self) -> None:
        self.record.written = int(time.time())
        if self._path:
            with contextlib.suppress(FileError, OSError):
                if not self._has_flags:
                    self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                StateFile(self._path, ProgressRecord).save(self.record)

    def save_the_rhythm(self, progress: Progress) -> None:
        """A job that has no flag, and no rhythm yet, gets no file."""
        rhythm = progress.rhythm
        if self._has_flags or rhythm.usual_pace or self.record.stalls:
            self.record = replace(
                self.record,
                usual_pace=rhythm.usual_pace,
                recent_pace=rhythm.recent_pace,
                longest_pause=rhythm.longest_pause,
                restarts_after=progress.restarts_after,
                warns_after=progress.limit if progress.needs_stillness else 0,
            )
            self.save()

    def add(self, stall: Stall) -> None:
        self.record.stalls = [*self.record.stalls, stall][-_MOST_STALLS:]

    def save_evidence(self, at: int, heading: str, finding: Finding, found: Evidence) -> str:
        """Return the file's name, or its path if it is not beside the output, or else "".

        Raise FileError if the disk of the job's output cannot be written.
        """
        if not self._path:
            return ""
        path = self._path.with_name(f"slurm-{self._job_id}.stall-{at}.txt")
        if self._has_flags:
            evidence.save(path, heading, finding, found)
            return path.name
        with contextlib.suppress(FileError, OSError):  # its home says nothing of that disk
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            evidence.save(path, heading, finding, found)
            return str(path)
        return ""

    def remove_unless_stalled(self) -> None:
        if self._path and not self.record.stalls:
            with contextlib.suppress(OSError):
                self._path.unlink()
