"""A job's watchdog. It runs beside the script, as the job's owner, and only ever asks.

It asks Slurm for the job's folders, and then for nothing while the job shows progress. Until a job
with no flag is old enough to be watched, it asks nothing and looks only for a step that has failed.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import zlib
from concurrent import futures
from pathlib import Path

from slurm_nvl.config import load_config
from slurm_nvl.job import evidence
from slurm_nvl.job.failed_step import FailedStep
from slurm_nvl.job.observer import TOO_SLOW, Observer
from slurm_nvl.job.stall_files import StallFiles
from slurm_nvl.job.watched import WatchedScript
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import FileError, SlurmError, UsageError
from slurm_nvl.model.evidence import Evidence
from slurm_nvl.model.progress_record import Stall
from slurm_nvl.model.protocol import JobRequest, Notice
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.spans import span
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.culprit import Finding, name_culprit
from slurm_nvl.policy.progress import Progress
from slurm_nvl.slurm.own_job import Folders, OwnJob

_LOOK, _RETRY, _FIRST_WAIT = 1, 10, 0.2  # seconds
_GLANCES = 10  # in each look, for a failed step
_RECORD_EVERY = 60  # seconds
_LAST_MINUTES = 120  # seconds before the time limit, in which a restart would gain nothing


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
        self._said: set[Cause | Notice] = set()  # what it has asked for since the last progress
        self._stall: Stall | None = None  # likewise
        self._recorded, self._looker = 0.0, futures.ThreadPoolExecutor(1)
        self._unseen_at = 0.0  # the earliest time to say that it has shown no progress at all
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
        run = int(self._script.variables.get("SLURM_RESTART_COUNT", "0"))
        self._files = StallFiles(self._script.job_id, run, folders.output, self._has_flags)
        try:
            self._follow(self._script.asked_for(folders.work))
        except UsageError as error:
            return self._cannot_watch(str(error))
        return self._files.remove_unless_stalled()

    def _follow(self, watch: Watch) -> None:
        site, script = self._config.stalls, self._script
        by_site = script.variables.get("SLURM_JOB_PARTITION") in site.restart_partitions
        by_site |= script.variables.get("SLURM_JOB_QOS") in site.restart_qos
        self._progress = Progress(watch, site, script.began, time.monotonic(), by_site)
        self._progress.was_visible = bool(self._files.record.stalls)  # in an earlier run
        self._observer = Observer(script, watch, self._progress, self._on_sign)
        while self._observe():
            self._judge(time.monotonic())

    def _observe(self) -> bool:
        """Take the next look, and return whether the script still runs."""
        since = time.monotonic()
        self._sleep(_LOOK)
        self._observer.observe(since)
        return self._script.runs

    def _gather(self, job: Job) -> Evidence | None:
        """Look at every node. Return None if the job has gone on or ended meanwhile."""
        progress, began = self._progress, time.monotonic()
        looking = self._looker.submit(evidence.gather, job, self._slurm, progress.window)
        while not futures.wait([looking], _FIRST_WAIT).done:
            if not self._observe() or progress.quiet_for(now := time.monotonic()) < now - began:
                return None
        return looking.result()

    def _on_sign(self) -> None:
        record = self._files.record
        record.last_progress = int(time.time())
        record.unwatched = "" if self._progress.was_visible else record.unwatched
        if Cause.STALL in self._said:
            self._withdraw()
        self._said, self._stall = set(), None

    def _judge(self, now: float) -> None:
        progress = self._progress
        if progress.is_due_for_a_look(now):
            with contextlib.suppress(SlurmError):
                self._examine()
            if progress.is_due_for_a_look(time.monotonic()):
                progress.excuse(time.monotonic())  # so it is examined once in each such time
        elif self._has_flags and progress.is_unseen(now) and now >= self._unseen_at:
            self._look_for_its_output()
        elif progress.is_unusually_quiet(now):
            self._ask(Notice.QUIET)
        if now > self._recorded + _RECORD_EVERY and self._script.runs:
            self._recorded = now
            self._files.save_the_rhythm(progress)

    def _look_for_its_output(self) -> None:
        """Ask the other nodes for their files, or else say that no progress can be seen."""
        observer, is_the_first_time = self._observer, not self._unseen_at
        self._unseen_at = time.monotonic() + 2 * self._progress.limit
        if is_the_first_time and self._script.spans_nodes and observer.signs.reads_output:
            with contextlib.suppress(SlurmError):
                job = self._slurm.job(self._script.job_id)
                if job and observer.follow(evidence.gather(job, self._slurm, 0).outputs):
                    return
        self._unseen_at = math.inf
        self._cannot_watch(observer.signs.why_none_is_seen)

    def _cannot_watch(self, why: str) -> None:
        self._files.record.unwatched = why
        self._files.save()
        self._ask(Notice.BLIND)

    def _examine(self) -> None:
        """Look at every node of a job that seems to have hung, and act on what that shows."""
        progress = self._progress
        if self._observer.look_everywhere():
            return
        job = self._slurm.job(self._script.job_id)
        if not job or self._is_excused(job):
            return
        if self._stall and job.request and job.request.kind is not Notice.RESTORED:
            # The daemon is away or paused, and the request would lapse.
            self._slurm.request(job, job.request._replace(at=int(time.time())))
            return
        if not (found := self._gather(job)):
            return
        if (age := found.youngest_step) is not None:
            progress.step_began(time.monotonic() - age)
        if job.marks.runner:  # which may have run the script again, as a new child
            progress.step_began(self._script.newest_child_began)
        self._observer.follow(found.outputs)
        progress.examined(time.monotonic(), found.activities)
        if self._observer.look_everywhere() or not progress.has_hung(now := time.monotonic()):
            return
        finding, wait = name_culprit(found), progress.restarts_after - progress.quiet_for(now)
        if wait > 0 or not progress.restarts_after:
            self._ask(Notice.STORAGE if finding.storage else Notice.QUIET)
            progress.leave_until(now + wait if progress.restarts_after else math.inf)
        elif not self._stall or self._stall.node in job.swaps.left:  # or it has had its answer
            self._stalled(job, finding, found)

    def _stalled(self, job: Job, finding: Finding, found: Evidence) -> None:
        if finding.storage and Notice.STORAGE in self._said:
            return
        stall, began, progress = self._stall_with(finding), time.monotonic(), self._progress
        still = ", and its nodes were still" if progress.needs_stillness else ""
        quiet = f"had shown no progress for {span(progress.quiet_for(began))} at {time.ctime()}"
        heading = f"Job {job.handle} {quiet}{still}."
        try:
            stall.evidence = self._files.save_evidence(stall.at, heading, finding, found)
            where = f" The evidence is in {stall.evidence}." if stall.evidence else ""
            evidence.tell(self._script.outputs, f"{heading} {finding.sentence}{where}")
            on_storage = finding.storage or time.monotonic() - began > TOO_SLOW
        except FileError:
            on_storage = True  # a full disk silences a job that works
        if self._observer.look_everywhere():
            return
        if on_storage:
            self._ask(Notice.STORAGE)
            return
        self._files.add(stall)
        self._files.save_the_rhythm(progress)
        if stall.fruitless >= self._config.stalls.futile_restarts:
            self._stall = stall if self._ask(Notice.FUTILE) else None
            return
        with contextlib.suppress(FileError):
            evidence.tell(
                self._script.outputs, "It is taken to have hung, so it is to be restarted."
            )
        self._stall = stall if self._ask(Cause.STALL, finding.node) else None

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
        place = zlib.crc32(self._observer.signs.lines.place.encode())
        stall = Stall(int(time.time()), finding.node, finding.why, last_line=place)
        for last in self._files.record.stalls[-1:]:
            if not self._progress.under_way or (place and place == last.last_line):
                stall.fruitless = last.fruitless + 1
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


if __name__ == "__main__":
    main()
