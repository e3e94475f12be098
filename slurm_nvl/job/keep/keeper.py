"""The keeper: one task on each working node, which looks after the job's folder there.

It reports what the job writes, follows the coordinator's orders, and serves its copies to the
other nodes. It decides only one thing by itself: to drop its copies when the job needs the room.
"""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NoReturn

from slurm_nvl.files.places import CHECKS_FOLDER, KEPT
from slurm_nvl.job.keep import connections, transfer
from slurm_nvl.job.keep.holder import Holder
from slurm_nvl.job.keep.listing import list_folder
from slurm_nvl.job.keep.store import Damaged, Store
from slurm_nvl.job.keep.tenancy import Exposed, Registration, Tenancy
from slurm_nvl.model import keep_protocol as messages
from slurm_nvl.model.keep_protocol import CHANGED, Done, Message, decode, encode
from slurm_nvl.policy.keep.changes import Changes, Listing

_SHORTEST_GAP, _LONGEST_GAP = 0.05, 0.5  # seconds between looks
_SHARE_OF_A_CORE = 0.02  # at most, for the looks at a folder of many files
_LONGEST_PROBLEM = 150  # characters


def main() -> None:
    # Signals for the job's steps come here too, and are not meant for us.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=_end_with_the_job, daemon=True).start()
    node, begin = os.environ["SLURMD_NODENAME"], decode(sys.stdin.buffer.readline())
    if isinstance(begin, messages.Begin):
        try:
            keeper = _Keeper(node, begin)
        except OSError as error:
            _report(messages.Unusable(node, _in_words(error), isinstance(error, Exposed)))
            sys.stdin.buffer.readline()
        else:
            keeper.run()
    _end()


def _end_with_the_job() -> None:
    """Slurm sends SIGCONT before the SIGTERM with which it ends a job."""
    while signal.sigwait({signal.SIGTERM}):
        if signal.sigtimedwait({signal.SIGCONT}, 0):
            _end()


def _end() -> NoReturn:
    transfer.stop_all()
    os._exit(0)


def _report(message: Message) -> None:
    try:
        os.write(1, encode(message))
    except OSError:
        _end()


def _in_words(error: OSError) -> str:
    named = f"{error.filename}: " if error.filename else ""
    return f"{named[-_LONGEST_PROBLEM // 2 :]}{error.strerror or error}"[:_LONGEST_PROBLEM]


class _Keeper:
    def __init__(self, node: str, begin: messages.Begin) -> None:
        self._node, self._record = node, begin.record
        self._tenancy = Tenancy.for_a_keeper(begin.folder, node, f"{CHECKS_FOLDER}/{KEPT}")
        address = connections.serve(begin.secret, self._answer)
        self._registration = Registration(
            begin.folder, os.environ["SLURM_JOB_ID"], node, begin.secret, begin.record, address, []
        )
        self._tenancy.register(self._registration)
        self._store = Store(begin.folder)
        self._holder = Holder(self._store, node, begin.secret)
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._worker = ThreadPoolExecutor(1)  # for what takes long, so that the looks go on
        self._base, self._gap = 0, _SHORTEST_GAP
        self._begin_to_look()
        _report(messages.Ready(node, *address))

    def run(self) -> None:
        threading.Thread(target=self._read_orders, daemon=True).start()
        threading.Thread(target=self._tenancy.remove_orphans, daemon=True).start()
        while not self._tenancy.is_over:
            with contextlib.suppress(queue.Empty):
                self._obey(self._orders.get(timeout=self._gap))
            with contextlib.suppress(OSError):  # the next look may do better
                self._look()

    def _read_orders(self) -> None:
        for order in map(decode, sys.stdin.buffer):
            if isinstance(order, messages.Quit):
                if order.succeeded and not self._tenancy.is_registered:
                    with contextlib.suppress(OSError):
                        self._tenancy.remove()
                        os.unlink(self._record)
                break
            if order is not None:
                self._orders.put(order)
        _end()

    def _answer(self, request: Message, connection: Connection) -> None:
        if isinstance(request, messages.Wanted):
            transfer.send(self._store, request, connection)

    def _obey(self, order: Message) -> None:
        holder = self._holder
        match order:
            case messages.Peers():
                holder.meet(order)
                with contextlib.suppress(OSError):
                    peers = list(order.addresses.values())
                    self._tenancy.register(self._registration._replace(peers=peers))
            case messages.Restore(number, generation, holders):
                self._do(number, lambda: self._restore(generation, dict(holders)))
            case messages.Cut(number, generation):
                self._cut(number, generation)
            case messages.Copy(number, generation):
                self._worker.submit(self._do, number, lambda: holder.copy_wards(generation))
            case messages.Prune(generations, also_strays):
                self._worker.submit(holder.prune, generations, also_strays)
            case messages.LastLook(number):
                self._do(number, lambda: self._look(is_the_last=True))

    def _do(self, order: int, work: Callable[[], None]) -> None:
        problem = ""
        try:
            work()
        except OSError as error:
            problem = _in_words(error)
        _report(Done(self._node, order, problem))

    def _restore(self, generation: int, holders: dict[int, list[str]]) -> None:
        if self._holder.rank in holders:
            self._holder.restore(generation, holders[self._holder.rank])
            self._begin_to_look()

    def _begin_to_look(self) -> None:
        self._reported: Listing = list_folder(self._store.files, {})[0]  # when it was last still
        self._changes = Changes(self._reported, time.time())
        self._said: type[Message] | None = None  # since the last change or cut

    def _look(self, is_the_last: bool = False) -> None:
        changes, began = self._changes, time.thread_time()
        finished, unfinished = list_folder(self._store.files, changes.finished)
        now = time.time()
        if changes.see(finished, unfinished, now) and self._said is not messages.Changing:
            self._say(messages.Changing(self._node, self._base))
        if is_the_last:
            changes.stop_waiting()
        usual = min(max(_SHORTEST_GAP, changes.settling_time / 4), _LONGEST_GAP)
        self._gap = max(usual, (time.thread_time() - began) / _SHARE_OF_A_CORE)
        if changes.is_still(now) and self._said is not messages.Still:
            self._reported = finished
            self._holder.note_a_save(changes.added_bytes())
            self._say(changes.report(self._node, self._base))
        if problem := self._holder.give_way(between_saves=self._said is messages.Still):
            _report(Done(self._node, 0, problem))

    def _say(self, report: Message) -> None:
        self._said = type(report)
        _report(report)

    def _cut(self, order: int, generation: int) -> None:
        """The state must still be the one reported, so that all nodes' are of one moment."""
        state = self._reported
        with contextlib.suppress(OSError):
            self._look()
        unchanged = self._changes.finished == state
        self._changes.count_from(state)
        self._base, self._said = order, None

        def keep() -> None:
            try:
                if not unchanged:
                    raise Damaged
                self._holder.keep(generation, state)
            except (Damaged, FileNotFoundError):
                raise OSError(CHANGED) from None

        if generation:
            self._worker.submit(self._do, order, keep)


if __name__ == "__main__":
    main()
