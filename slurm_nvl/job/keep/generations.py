"""The generations of a job's kept folder: making, copying, restoring and dropping them.

The record is written before anything that it lists is removed, so the next run never looks in vain.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from slurm_nvl.job.keep.caretaker import release
from slurm_nvl.job.keep.record_file import write_record
from slurm_nvl.job.keep.rounds import NoFolder, Rounds
from slurm_nvl.model import keep_protocol as messages
from slurm_nvl.model.keep_record import Generation, KeepRecord

_PATIENCE = 30  # seconds for any order that work waits for, beside the time for its bytes
_SLOWEST = 50e6  # bytes a second
_CARETAKER_STARTS = 5  # seconds


class Generations:
    def __init__(
        self, record: KeepRecord, path: str, rounds: Rounds, say: Callable[[str], None]
    ) -> None:
        self._record, self._path, self._rounds, self._say = record, path, rounds, say
        self._partners: list[int] = []
        self._uncopied: Generation | None = None
        self._told: set[str] = set()

    def open(self, nodes: Sequence[str], partners: Callable[[Sequence[str]], list[int]]) -> None:
        """Start keepers on these nodes, which are in the order of their ranks."""
        record = self._record
        begin = messages.Begin(record.folder, record.secret, self._path)
        record.addresses |= self._rounds.start(nodes, begin)
        self._partners = partners(nodes)
        self._rounds.tell(messages.Peers(list(nodes), self._partners, record.addresses))
        self.save_the_record()

    def restore(self, ranks: Collection[int], obstacle: str) -> Generation | None:
        """Fill these ranks' folders from the newest generation that all can have, or empty them."""
        record, nodes = self._record, self._rounds.nodes
        for generation in [] if obstacle else record.generations:
            holders = [(rank, generation.holders[rank]) for rank in ranks]
            order = partial(messages.Restore, generation=generation.number, holders=holders)
            if obstacle := self._rounds.ask(order, _PATIENCE + generation.largest / _SLOWEST):
                continue
            for rank, node in enumerate(nodes):
                generation.holders[rank] = list(dict.fromkeys([node, *generation.holders[rank]]))
            generation.restores, generation.safe = generation.restores + 1, False
            record.generations, record.emptied, self._uncopied = [generation], "", generation
            return generation
        nothing = partial(messages.Restore, generation=0, holders=[(rank, []) for rank in ranks])
        largest = max((each.largest for each in record.generations), default=0)
        if problem := self._rounds.ask(nothing, _PATIENCE + largest / _SLOWEST):
            raise NoFolder(problem)
        record.generations, record.emptied, record.trouble, self._uncopied = [], obstacle, "", None
        self._drop_the_rest()
        return None

    def forget_all(self, why: str) -> None:
        """Give up the present folders, on every node."""
        record = self._record
        self._release(list(record.addresses))
        record.generations, record.emptied, self._uncopied = [], why, None

    def tend(self) -> None:
        """Do the next thing that is due while the job works, or wait a little."""
        rounds = self._rounds
        if rounds.dropped:
            for generation in self._record.generations:
                generation.safe = False
            problem, rounds.dropped = rounds.dropped, ""
            self.note_trouble(problem)
        elif self._uncopied:
            self._copy(self._uncopied)
        elif rounds.unkept:
            self._keep()
        else:
            rounds.wait()

    def keep_the_last_save(self) -> None:
        """Keep what the work has saved as it ended. Its nodes serve that, so it needs no copy."""
        self._rounds.look_a_last_time(_PATIENCE)
        if self._rounds.unkept:
            self._keep(_PATIENCE)
        self.save_the_record()

    def note_trouble(self, problem: str) -> None:
        """Record why saves have no copies, and tell the owner once of each kind."""
        self._record.trouble = problem
        self._tell_once(problem.partition(", ")[2], f"the kept folder has no safe copy: {problem}")
        self.save_the_record()

    def save_the_record(self) -> None:
        try:
            write_record(self._path, self._record)
        except OSError as error:
            said = (
                f"cannot write {self._path} ({error.strerror}), so a requeue may find no kept files"
            )
            self._tell_once(self._path, said)

    def _keep(self, limit: float = math.inf) -> None:
        record, rounds, whole = self._record, self._rounds, self._rounds.unkept
        assert whole
        holders = [[node] for node in rounds.nodes]
        generation = Generation(time.time_ns() // 1000, whole.saved, whole.largest, holders)
        if problem := rounds.cut(generation.number, limit):
            if problem != messages.CHANGED:
                self.note_trouble(problem)
            rounds.tell(messages.Prune([each.number for each in record.generations], False))
            return
        for rank, partner in enumerate(self._partners):  # which may have it before it says so
            holders[rank] += [rounds.nodes[partner]] * (partner != rank)
        # Beside it stays the last safe one, or else the one that the job was started from.
        earlier = [each for each in record.generations if each.safe or each.restores]
        record.generations, self._uncopied = [generation, *earlier[:1]], generation

    def _copy(self, generation: Generation) -> None:
        record, nodes = self._record, self._rounds.nodes
        problem = self._rounds.ask(partial(messages.Copy, generation=generation.number))
        self._uncopied = None
        if problem:
            self.note_trouble(problem)
            self._rounds.tell(messages.Prune([each.number for each in record.generations], False))
            return
        pairs = zip(nodes, map(nodes.__getitem__, self._partners), strict=True)
        generation.holders, generation.safe = [list(dict.fromkeys(pair)) for pair in pairs], True
        record.generations, record.trouble = [generation], ""
        self._drop_the_rest()

    def _drop_the_rest(self) -> None:
        """Remove every copy but the working nodes' of the listed generations."""
        record = self._record
        self._release(record.addresses.keys() - set(self._rounds.nodes))
        self._rounds.tell(messages.Prune([each.number for each in record.generations], True))

    def _release(self, nodes: Collection[str]) -> None:
        addresses = [self._record.addresses.pop(node) for node in nodes]
        self.save_the_record()
        if addresses:
            arguments = addresses, self._record.secret, _CARETAKER_STARTS
            threading.Thread(target=release, args=arguments, daemon=True).start()

    def _tell_once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._say(message)
