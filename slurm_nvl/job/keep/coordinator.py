"""The coordinator of a job's kept folder. The runner starts it, beside itself.

It has each whole save kept as a generation and copied to the partners. Before work starts again it
has every rank's folder filled from one generation, or else every folder emptied.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import secrets
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection

from slurm_nvl.config import load_config
from slurm_nvl.job.keep import connections
from slurm_nvl.job.keep.generations import Generations
from slurm_nvl.job.keep.record_file import read_record
from slurm_nvl.job.keep.rounds import Interrupted, NoFolder, Request, Rounds, StepEnded
from slurm_nvl.job.keep.store import FILES
from slurm_nvl.job.keep.tenancy import PREFIX
from slurm_nvl.job.verdict import drop_owners_settings
from slurm_nvl.model.errors import NvlError, SlurmError
from slurm_nvl.model.keep_protocol import Finish, Message, Start, Started, Stopped, encode
from slurm_nvl.model.keep_record import KeepRecord, record_name
from slurm_nvl.model.protocol import JobRequest, Notice
from slurm_nvl.model.spans import span
from slurm_nvl.policy.keep.partners import partners_of
from slurm_nvl.policy.keep.restores import obstacle
from slurm_nvl.slurm.own_job import OwnJob

# In seconds:
_RETRY, _LONGEST_RETRY = 3, 300  # before a step that has ended is started again
_TELLS_AFTER = (1, 4, 8)  # for the work to start first, and the tag of its failure to go
_MOST_LAUNCHES = 4  # that work waits for


def main() -> None:
    """The arguments are the folder that --nvl-keep names, and the job's handle."""
    variables, config = dict(os.environ), load_config()
    drop_owners_settings()
    slurm = OwnJob(config.daemon.command_timeout, config.daemon.wake_port)
    try:
        output = str(slurm.folders(sys.argv[2]).output)
    except NvlError:
        output = os.path.dirname(os.path.realpath("/dev/stderr"))
    _Coordinator(sys.argv[1], output, variables, slurm).run()
    os._exit(0)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"slurm-nvl: {message}", file=sys.stderr, flush=True)


class _Coordinator:
    def __init__(
        self, under: str, output: str, variables: Mapping[str, str], slurm: OwnJob
    ) -> None:
        self._under, self._slurm, self._job = under, slurm, variables["SLURM_JOB_ID"]
        path = os.path.join(output, record_name(self._job))
        cluster = variables.get("SLURM_CLUSTER_NAME", "")
        self._has_run = variables.get("SLURM_RESTART_COUNT", "0") != "0"
        # In a first run, any record is that of an earlier job with this id.
        record = read_record(path) if self._has_run else None
        if not (record and record.cluster == cluster):
            record = KeepRecord(
                cluster=cluster, secret=secrets.token_hex(), folder=self._new_name()
            )
            record.trouble = f"{path} is missing or damaged" if self._has_run else ""
        self._record, self._rounds = record, Rounds(record, variables)
        self._generations = Generations(record, path, self._rounds, _say)
        self._unrestored: set[int] | None = None  # the ranks whose folders may be wrong; None: all
        self._started = Started("", False)
        self._racks: dict[str, str] = {}
        self._retry = _RETRY
        record.coordinator = connections.serve(record.secret, self._answer)
        threading.Thread(target=self._end_with_the_runner, daemon=True).start()
        print(json.dumps([path, *record.coordinator, record.secret]), flush=True)

    def run(self) -> None:
        rounds = self._rounds
        while True:
            request, rounds.request = rounds.request, None
            with contextlib.suppress(Interrupted):
                if not request:
                    self._keep_saves()
                elif isinstance(request.message, Finish):
                    return rounds.end(request.message.succeeded)
                else:
                    self._serve(request)

    def _answer(self, message: Message, connection: Connection) -> None:
        answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._rounds.put(Request(message, answers.put))
        if (answer := answers.get()) is not None:
            connection.send_bytes(encode(answer))

    def _end_with_the_runner(self) -> None:
        sys.stdin.buffer.read()
        self._rounds.put(Request(Finish(False), lambda answer: None))

    def _serve(self, request: Request) -> None:
        """Answer a request. A Start that another request interrupts is taken up again."""
        message = request.message
        if isinstance(message, Stopped):
            try:
                self._stopped(message)
            finally:
                request.answer(None)
        elif isinstance(message, Start):
            try:
                request.answer(self._start(message))
            except Interrupted:
                later = self._rounds.request
                if later and isinstance(later.message, Start):  # which knows the newer nodes
                    self._rounds.request = later.answering_too(request)
                else:
                    self._rounds.put(request)

    def _keep_saves(self) -> None:
        """Do the next thing that is due while the job works. A step that has ended is replaced."""
        rounds = self._rounds
        try:
            if not rounds.judges:
                rounds.wait(_LONGEST_RETRY)
            elif rounds.nodes:
                self._generations.tend()
            else:
                self._retry = min(2 * self._retry, _LONGEST_RETRY)
                self._pause(self._retry)
                self._generations.open(self._record.nodes, self._partners)
        except StepEnded:
            pass  # usually for a swap or a requeue, which is about to show
        except NoFolder as error:
            rounds.judges = False
            self._generations.note_trouble(str(error))

    def _stopped(self, stopped: Stopped) -> None:
        rounds = self._rounds
        try:
            with contextlib.suppress(SlurmError, StepEnded, NoFolder):
                if rounds.judges and stopped.has_a_signal and self._has_had_its_signal():
                    self._generations.keep_the_last_save()
        finally:
            rounds.judges &= not stopped.failed

    def _has_had_its_signal(self) -> bool:
        job = self._slurm.job(self._job)
        if not job:
            return False
        for_a_swap = not set(job.swaps.told).isdisjoint(self._record.nodes)
        return for_a_swap or bool(job.marks.leave and job.marks.run == job.started)

    def _start(self, start: Start) -> Started:
        record, rounds = self._record, self._rounds
        everyone = set(range(len(start.nodes)))
        pairs = enumerate(zip(start.nodes, record.nodes, strict=False))
        changed = {rank for rank, (new, old) in pairs if new != old}
        ranks = changed | (everyone if self._unrestored is None else self._unrestored)
        if start.again or not ranks.isdisjoint(start.ranks):
            ranks.update(start.ranks)
        if ranks:
            self._unrestored, rounds.judges = ranks, False
            try:
                self._restore(start.nodes, ranks)
                self._started = Started(os.path.join(record.folder, FILES), True)
            except (NoFolder, StepEnded) as error:
                if start.path_is_fixed:
                    _say(f"the kept folders are in doubt: {error}")
                    return Started("", False)
                self._started = self._start_afresh(start.nodes, error)
            self._unrestored, self._has_run, self._retry = set(), True, _RETRY
            record.nodes = start.nodes
            self._generations.save_the_record()
        rounds.judges = self._started.whole
        # Folders that are not kept are as good as they were, for a step on the same nodes.
        return self._started._replace(whole=True)

    def _restore(self, nodes: Sequence[str], ranks: set[int]) -> None:
        record, generations = self._record, self._generations
        for launches_left in reversed(range(_MOST_LAUNCHES)):
            try:
                generations.open(nodes, self._partners)
                why_not = obstacle(record, len(nodes), partial(self._has_lost_a_node, nodes))
                generation = generations.restore(ranks, why_not)
                break
            except StepEnded as error:
                if not launches_left:
                    raise StepEnded(f"the step that copies them fails: {error}") from None
                self._pause(_RETRY)
        if generation:
            age = span(max(time.time() - generation.saved, 0))
            _say(f"each rank has its kept folder back, as it was {age} ago")
            threading.Thread(
                target=self._tell_the_daemon, args=(generation.saved,), daemon=True
            ).start()
        elif self._has_run:
            _say(f"the kept folders are empty: {record.emptied}")
        else:
            record.emptied = ""

    def _start_afresh(self, nodes: Sequence[str], error: Exception) -> Started:
        """Give the job a folder of a new name, which has no old files even on a silent node."""
        record, generations = self._record, self._generations
        generations.forget_all(str(error) if self._has_run else "")
        if self._has_run:
            _say(f"the kept folders are empty: {error}")
            record.folder = self._new_name()
            try:
                generations.open(nodes, self._partners)
                return Started(os.path.join(record.folder, FILES), True)
            except (NoFolder, StepEnded) as again:
                error = again
        generations.note_trouble(str(error))
        if isinstance(error, StepEnded) or (isinstance(error, NoFolder) and error.exposed):
            _say("the script gets no SLURM_NVL_KEEP")
            return Started("", False)
        return Started(os.path.join(record.folder, FILES), False)

    def _new_name(self) -> str:
        return os.path.join(self._under, f"{PREFIX}{self._job}-{secrets.token_hex(4)}")

    def _partners(self, nodes: Sequence[str]) -> list[int]:
        if len(nodes) > 1 and not self._racks:
            with contextlib.suppress(SlurmError):
                racks = self._slurm.topology().blocks
                self._racks = {node: rack.name for rack in racks for node in rack.nodes}
        return partners_of([self._racks.get(node, "") for node in nodes])

    def _has_lost_a_node(self, nodes: Sequence[str]) -> bool:
        """Whether a node that the job has just left is out of service. In doubt, one is."""
        left = set(self._record.nodes).difference(nodes)
        try:
            known = self._slurm.nodes() if left else {}
        except SlurmError:
            return True
        return any(not known[node].in_service for node in left & known.keys())

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._rounds.wait(left)

    def _tell_the_daemon(self, saved: float) -> None:
        """Give the report the time of the save, unless a graver tag stays in the job's Comment."""
        for pause in _TELLS_AFTER:
            time.sleep(pause)
            with contextlib.suppress(SlurmError):
                job = self._slurm.job(self._job)
                if job and job.state == "RUNNING" and job.own_comment is None:
                    request = JobRequest(job.started, Notice.RESTORED, round(saved))
                    return self._slurm.request(job, request)
        return None


if __name__ == "__main__":
    main()
