"""A node as the holder of copies: of its own rank, and of its *wards*, whose partner it is.

The job's next save always comes first. So room is left for it, and the copies go if it is short.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection

from slurm_nvl.job.keep import connections, transfer
from slurm_nvl.job.keep.room import Room
from slurm_nvl.job.keep.store import Damaged, Manifest, Store, manifest_from
from slurm_nvl.model.keep_protocol import Peers, Wanted
from slurm_nvl.model.keep_record import Address
from slurm_nvl.policy.keep.changes import Listing

NO_ROOM = "there is no room for copies beside the job's next save"

_BETWEEN_SAVES, _DURING_A_SAVE = 1.25, 0.25  # saves for which room is left
_CARETAKER_STARTS = 3  # seconds, on a node that the job has only just left


class Holder:
    def __init__(self, store: Store, node: str, secret: str) -> None:
        self._store, self._node, self._secret = store, node, secret
        self._room = Room(store.blobs)
        self._saves = deque([0], maxlen=2)  # the sizes of the last ones
        self._peers = Peers([], [], {})
        self.rank, self._wards = -1, list[int]()

    def meet(self, peers: Peers) -> None:
        self._peers, self.rank = peers, peers.nodes.index(self._node)
        partners = enumerate(peers.partners)
        self._wards = [rank for rank, partner in partners if partner == self.rank != rank]

    def note_a_save(self, size: int) -> None:
        if size:
            self._saves.append(size)

    def give_way(self, between_saves: bool) -> str:
        """Drop all copies if the job may need their room, and then return why."""
        needed = max(self._saves) * (_BETWEEN_SAVES if between_saves else _DURING_A_SAVE)
        if not self._store.manifests() or self._room.free() >= needed:
            return ""
        transfer.stop_all()
        self._store.prune(())
        return NO_ROOM

    def keep(self, generation: int, listing: Listing) -> None:
        if self._room.free() < max(self._saves) * _BETWEEN_SAVES:
            raise OSError(NO_ROOM)
        self._store.keep(generation, self.rank, listing)

    def copy_wards(self, generation: int) -> None:
        def make_room(size: int) -> None:
            self._make_room(generation, size + max(size, *self._saves) * _BETWEEN_SAVES)

        for ward in self._wards:
            self._fetch(Wanted(generation, ward), self._peers.nodes[ward], make_room)

    def restore(self, generation: int, holders: Sequence[str]) -> None:
        """Empty the job's folder, and fill it with this rank's files of a generation, if not 0."""
        self._store.empty_the_jobs_folder()
        if generation:
            manifest = self._bring(Wanted(generation, self.rank), holders)
            self._store.fill_the_jobs_folder(manifest)

    def prune(self, generations: Collection[int], also_strays: bool) -> None:
        own = {self.rank, *self._wards}
        held = (each for each in self._store.manifests() if each[0] in generations)
        self._store.prune([each for each in held if each[1] in own or not also_strays])

    def _bring(self, wanted: Wanted, holders: Sequence[str]) -> Manifest:
        """Return the manifest once its blobs are here. The job's own nodes are asked first."""
        with contextlib.suppress(Damaged):
            manifest = manifest_from(self._store.manifest_text(*wanted))
            if not self._store.remove_damaged(manifest):
                return manifest
        working, failures = set(self._peers.nodes), []
        for node in sorted(holders, key=lambda node: node not in working):
            if node != self._node and node in self._peers.addresses:
                try:
                    return self._fetch(
                        wanted, node, lambda size: self._make_room(wanted.generation, size)
                    )
                except OSError as error:
                    failures.append(f"{node}: {error.strerror or error}")
        told = f" ({'; '.join(failures)})" if failures else ""
        raise OSError(f"no sound copy of rank {wanted.rank}'s files is left{told}")

    def _fetch(self, wanted: Wanted, node: str, make_room: Callable[[int], None]) -> Manifest:
        address: Address = self._peers.addresses[node]
        patience = 0 if node in self._peers.nodes else _CARETAKER_STARTS

        def connect(request: Wanted) -> Connection:
            return connections.ask(address, self._secret, request, patience)

        return transfer.fetch(self._store, wanted, connect, make_room)

    def _make_room(self, generation: int, needed: float) -> None:
        """Give up the other generations if need be, and raise OSError if that is not enough."""
        if self._room.free() < needed:
            self.prune([generation], also_strays=False)
        if self._room.free() < needed:
            raise OSError(NO_ROOM)
