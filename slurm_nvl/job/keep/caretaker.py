"""The caretaker of a folder that its keeper has left. The watcher starts it, as the job's owner.

It serves the copies to the job's next run, and removes the folder when the job has ended or needs
it no more. The caretakers of a job together ask Slurm about once a second at most.
"""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from slurm_nvl.job.keep import connections, transfer
from slurm_nvl.job.keep.room import Room
from slurm_nvl.job.keep.store import Store
from slurm_nvl.job.keep.tenancy import Registration, Tenancy
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.keep_protocol import Message, Release, Wanted
from slurm_nvl.model.keep_record import LONGEST_STAY, Address

# In seconds:
_GLANCE = 0.05
_MAY_BE_REVIVED = 3  # after a job's end, in which a node's fault can still have it requeued
_SHORT_OF_ROOM = 0.1  # of the file system, free
_TOLD_AT_ONCE = 32


def main() -> None:
    try:
        tenancy, registration = Tenancy.for_a_caretaker(sys.argv[1])
    except BlockingIOError:  # another process still looks after it
        return
    except (OSError, ValueError, TypeError):
        os.unlink(sys.argv[1])
        return
    _Caretaker(tenancy, registration).run()
    transfer.stop_all()


def release(addresses: list[Address], secret: str, patience: float = 0) -> None:
    """Tell the caretakers at these addresses to remove their folders."""

    def tell(address: Address) -> None:
        with contextlib.suppress(OSError):
            connections.ask(address, secret, Release(), patience).close()

    with ThreadPoolExecutor(_TOLD_AT_ONCE) as tellers:
        list(tellers.map(tell, addresses))


class _Caretaker:
    def __init__(self, tenancy: Tenancy, registration: Registration) -> None:
        self._tenancy, self._registration = tenancy, registration
        self._released, self._began = threading.Event(), time.monotonic()
        self._store: Store | None = None
        with contextlib.suppress(OSError):  # it must still remove the folder
            self._store = Store(registration.folder)
            connections.serve(registration.secret, self._answer, registration.address)
        self._room = Room(registration.folder)
        self._free_at_first = self._room.free()

    def run(self) -> None:
        threading.Thread(target=self._follow_the_job, daemon=True).start()
        while not self._tenancy.is_over:
            if self._released.wait(_GLANCE):
                return self._tenancy.remove()
        return None

    def _answer(self, request: Message, connection: Connection) -> None:
        if isinstance(request, Wanted) and self._store:
            transfer.send(self._store, request, connection)
        elif isinstance(request, Release):
            self._released.set()

    def _follow_the_job(self) -> None:
        """Ask Slurm at this node's turns, and at once if the folder is in anyone's way."""
        registration, has_ended, was_in_the_way = self._registration, False, False
        round_time = max(_MAY_BE_REVIVED, len(registration.peers))
        turn = time.monotonic() + 1 + random.uniform(0, round_time)
        while not self._released.wait(0.25):
            in_the_way = self._is_in_the_way()
            if time.monotonic() < turn and (was_in_the_way or not in_the_way):
                continue
            had_ended, was_in_the_way = has_ended, in_the_way
            try:
                has_ended, works_here = self._ask_slurm()
            except SlurmError:
                has_ended, works_here = False, True
            if has_ended and had_ended:
                with contextlib.suppress(OSError):
                    os.unlink(registration.record)
                peers = [peer for peer in registration.peers if peer != registration.address]
                release(peers, registration.secret)
            if (has_ended and had_ended) or (in_the_way and not works_here):
                self._released.set()
            slower = (time.monotonic() - self._began) / 10  # as a job may wait for long
            turn = time.monotonic() + (_MAY_BE_REVIVED if has_ended else max(round_time, slower))

    def _is_in_the_way(self) -> bool:
        """Whether it has waited too long, or someone is filling the little room that is left."""
        try:
            free, total = self._room.free(), shutil.disk_usage(self._registration.folder).total
        except OSError:  # something else has removed it
            return True
        is_short = free < min(_SHORT_OF_ROOM * total, 0.9 * self._free_at_first)
        return is_short or time.monotonic() > self._began + LONGEST_STAY

    def _ask_slurm(self) -> tuple[bool, bool]:
        """Return whether the job has ended, and whether it works on this node."""
        from slurm_nvl.slurm.own_job import OwnJob  # which serving the copies need not wait for

        job, node = OwnJob().job(self._registration.job), self._registration.node
        if job is None:
            return True, False
        works_here = job.on_nodes and node in job.nodes and node not in job.swaps.left
        return job.ended and job.state != "COMPLETING", works_here


if __name__ == "__main__":
    main()
