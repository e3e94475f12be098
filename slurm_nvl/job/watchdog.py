"""A job's watchdog. It runs beside the script, as the job's owner, and only ever asks.

It asks Slurm for the job's folders, and then for nothing while the job shows progress. Until a job
with no flag is old enough to be watched, it asks nothing and looks only for a step that has failed.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from slurm_nvl.config import load_config
from slurm_nvl.files.state import StateFile
from slurm_nvl.job import evidence
from slurm_nvl.job.failed_step import FailedStep
from slurm_nvl.job.record_place import beside_output, in_home
from slurm_nvl.job.signs import Signs
from slurm_nvl.job.watched import WatchedScript
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import FileError, NvlError, SlurmError, UsageError
from slurm_nvl.model.evidence import Evidence
from slurm_nvl.model.progress_record import ProgressRecord, Stall
from slurm_nvl.model.protocol import JobRequest, Notice
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.spans import span
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.culprit import Finding, name_culprit
from slurm_nvl.policy.progress import Progress
from slurm_nvl.slurm.own_job import Folders, OwnJob

_LOOK, _RETRY = 1, 10  # seconds
_GLANCES = 10  # in each look, for a failed step
_TOO_SLOW = 5  # seconds. A look or a write that takes longer shows that storage has stalled
_RECORD_EVERY = 60  # seconds
_LAST_MINUTES = 120  # seconds before the time limit, in which a restart would gain nothing
_MOST_STALLS = 20  # that the record keeps


def main() -> None:
    os.nice(5)
    script, config = WatchedScript(int(sys.argv[1]), sys.argv[2]), load_config()
    slurm = OwnJob(config.daemon.command_timeout, config.daemon.wake_port)
    if config.manages([script.variables.get("SLURM_JOB_PARTITION", "")]):
        Watchdog(script, config, slurm).run()


class Watchdog:
    def __init__(self, script: WatchedScript, config: Config, slurm: OwnJob) -> None:
        self._script, self._config, self._slurm = script, config, slurm
        outputs = script.outputs if script.spans_nodes else []
        self._failed_step = FailedStep(script.job_id, outputs, slurm)
        self._record = ProgressRecord(int(script.variables.get("SLURM_RESTART_COUNT", "0")))
        self._said: set[Cause | Notice] = set()  # what it has asked for since the last progress
        self._stall: Stall | None = None  # likewise
        self._recorded = 0.0
        self._has_flags = True  # also if its flags are wrong
        with contextlib.suppress(UsageError):
            self._has_flags = script.asked_for(Path("/")) != Watch()

    def run(self) -> None:
        try:
            if folders := self._await_folders():
                self._watch(folders)
        finally:
            self._failed_step.withdraw()

    def _await_folders(self) -> Folders | None:
        """Return the job's folders once it is due to be watched, or None if the script ends."""
        due = 0 if self._has_flags else self._script.began + self._config.stalls.learn_after
        while self._script.runs:
            if time.monotonic() >= due:
                with contextlib.suppress(SlurmError):
                    return self._slurm.folders(self._script.handle)
                due = time.monotonic() + _RETRY
            self._sleep(_LOOK)
        return None

    def _sleep(self, seconds: float) -> None:
        """Sleep, and look meanwhile for a failed step, of which the daemon must learn at once."""
        glances = _GLANCES if self._script.spans_nodes else 1
        for _ in range(glances):
            time.sleep(seconds / glances)
            if not self._script.runs:
                return
            self._failed_step.look(time.monotonic())

    def _watch(self, folders: Folders) -> None:
        self._open_record(folders.output)
        try:
            watch = self._script.asked_for(folders.work)
            self._follow(watch, Signs(watch, self._script.outputs))
        except UsageError as error:
            if self._has_flags:
                self._record.unwatched = str(error)
                self._save()
                self._ask(Notice.BLIND)
                return
        if self._path and not self._record.stalls:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _open_record(self, output: Path) -> None:
        """Take over the stalls of earlier runs, from either place."""
        beside = beside_output(self._script.job_id, output)
        self._path = (
            beside if self._has_flags else in_home(self._script.job_id, output, os.getuid())
        )
        for path in filter(None, (self._path, beside)):
            with contextlib.suppress(OSError, ValueError, NvlError):
                stalls = self._record.stalls or StateFile(path, ProgressRecord).peek().stalls
                self._record.stalls = stalls

    def _follow(self, watch: Watch, signs: Signs) -> None:
        site, variables = self._config.stalls, self._script.variables
        by_site = variables.get("SLURM_JOB_PARTITION") in site.restart_partitions
        by_site |= variables.get("SLURM_JOB_QOS") in site.restart_qos
        self._signs = signs
        self._progress = Progress(watch, site, self._script.began, time.monotonic(), by_site)
        while self._script.runs:
            self._look(after=_LOOK)
            self._judge(time.monotonic())

    def _judge(self, now: float) -> None:
        if self._progress.has_stalled(now):
            with contextlib.suppress(SlurmError):
                self._stalled()
            self._progress.excuse(time.monotonic())  # so it is examined once in each stall time
        elif self._progress.is_unusually_quiet(now) and Notice.QUIET not in self._said:
            self._ask(Notice.QUIET)
        if now > self._recorded + _RECORD_EVERY and self._script.runs:
            self._record_the_rhythm()

    def _look(self, after: float = 0) -> bool:
        """Sleep `after` seconds, then return whether the job shows progress or has an excuse."""
        began = time.monotonic()
        if after:
            self._sleep(after)
        try:
            count, unsure = self._signs.look(), self._signs.missed_some
        except OSError:
            count, unsure = 0, True
        now = time.monotonic()
        if excused := unsure or self._script.is_suspended or now - began > _TOO_SLOW:
            self._progress.excuse(now)
        if count:
            self._progress.saw(now, count)
            self._record.last_progress = int(time.time())
            if Cause.STALL in self._said:
                self._withdraw()
            self._said, self._stall = set(), None
        return bool(count or excused)

    def _stalled(self) -> None:
        job, progress = self._slurm.job(self._script.job_id), self._progress
        if not job or self._is_excused(job):
            return
        if self._stall and job.request and job.request.kind is not Notice.RESTORED:
            # The daemon is away or paused, and the request would lapse.
            self._slurm.request(job, job.request._replace(at=int(time.time())))
            return
        quiet_for, found = progress.quiet_for(time.monotonic()), evidence.gather(job, self._slurm)
        if (age := found.youngest_step) is not None:
            progress.step_began(time.monotonic() - age)
        if job.marks.runner:  # which may have run the script again, as a new child
            progress.step_began(self._script.newest_child_began)
        if self._look() or not progress.has_stalled(time.monotonic()):
            return
        finding = name_culprit(found)
        if self._stall and not (self._stall.node and self._stall.node in job.swaps.left):
            return  # it has had its answer
        if finding.storage and Notice.STORAGE in self._said:
            return
        stall, began = self._stall_with(finding), time.monotonic()
        heading = f"Job {job.handle} had shown no progress for {span(quiet_for)} at {time.ctime()}."
        try:
            self._save_evidence(stall, heading, finding, found)
            on_storage = finding.storage or time.monotonic() - began > _TOO_SLOW
        except FileError:
            on_storage = True  # a full disk silences a job that works
        if self._look():
            return
        if on_storage:
            self._ask(Notice.STORAGE)
            return
        futile = stall.fruitless >= self._config.stalls.futile_restarts
        self._record.stalls = [*self._record.stalls, stall][-_MOST_STALLS:]
        self._record_the_rhythm()
        if self._ask(Notice.FUTILE) if futile else self._ask(Cause.STALL, finding.node):
            self._stall = stall

    def _save_evidence(self, stall: Stall, heading: str, finding: Finding, found: Evidence) -> None:
        """Save the evidence. Raise FileError if the disk of the job's output cannot be written."""
        if self._has_flags and self._path:
            evidence.save(self._path.with_name(stall.evidence), heading, finding, found)
            return
        name, stall.evidence = stall.evidence, ""
        if self._path:
            with contextlib.suppress(FileError, OSError):  # its home says nothing of that disk
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                evidence.save(self._path.with_name(name), heading, finding, found)
                stall.evidence = str(self._path.with_name(name))
        where = f" The evidence is in {stall.evidence}." if stall.evidence else ""
        evidence.tell(self._script.outputs, f"{heading}{where}")

    def _is_excused(self, job: Job) -> bool:
        """Whether the job is suspended, ending, checkpointing, or being dealt with already."""
        now, node = time.time(), self._script.variables.get("SLURMD_NODENAME")
        if job.state != "RUNNING" or job.preempted or job.batch_host not in ("", node):
            return True
        # Slurm does not show how long before the time limit the job has its own signal.
        last_minutes = self._config.stalls.startup if job.marks.signal else _LAST_MINUTES
        signalled = job.marks.run == job.started and job.marks.leave >= now
        return bool(signalled or job.swaps.leaving or job.failing or now > job.due - last_minutes)

    def _stall_with(self, finding: Finding) -> Stall:
        at, line = int(time.time()), self._signs.last_line
        name = f"slurm-{self._script.job_id}.stall-{at}.txt"
        stall = Stall(at, finding.node, finding.why, name, line)
        for last in self._record.stalls[-1:]:
            if not self._progress.under_way or (line and line == last.last_line):
                return replace(stall, fruitless=last.fruitless + 1)
        return stall

    def _ask(self, kind: Cause | Notice, node: str = "") -> bool:
        """Put a request in the job's Comment, and return True, unless a graver tag is there."""
        if kind in self._said and kind != Cause.STALL:
            return True
        self._said.add(kind)
        with contextlib.suppress(SlurmError):
            job = self._slurm.job(self._script.job_id)
            restarting = job and job.request and job.request.cause
            if job and job.state == "RUNNING" and not (job.failing or restarting):
                self._slurm.request(job, JobRequest(job.started, kind, int(time.time()), node))
                return True
        return False

    def _withdraw(self) -> None:
        """Withdraw a stall's request, unless a swap has begun: the progress may be its step's."""
        with contextlib.suppress(SlurmError):
            job = self._slurm.job(self._script.job_id)
            if job and job.request and job.request.kind == Cause.STALL and not job.swaps.leaving:
                self._slurm.update_job(job, comment=job.own_comment)

    def _record_the_rhythm(self) -> None:
        progress, rhythm = self._progress, self._progress.rhythm
        if not (progress.restarts_after or rhythm.usual_pace):
            return
        self._record = replace(
            self._record,
            usual_pace=rhythm.usual_pace,
            recent_pace=rhythm.recent_pace,
            longest_pause=rhythm.longest_pause,
            restarts_after=progress.restarts_after,
            warns_after=progress.warns_after,
        )
        self._save()

    def _save(self) -> None:
        self._recorded, self._record.written = time.monotonic(), int(time.time())
        if self._path:
            with contextlib.suppress(FileError, OSError):
                if not self._has_flags:
                    self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                StateFile(self._path, ProgressRecord).save(self._record)


if __name__ == "__main__":
    main()
