"""Telling our reservations from the site's, whichever back end has listed them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from slurm_nvl.model.closure import Closure, read_closure
from slurm_nvl.model.fence import Fence, read_fence
from slurm_nvl.model.guard import GUARD, read_guard
from slurm_nvl.model.snapshot import LAST_SPARES, PAUSE, SPARES, Reservation, Reservations


class Listed(NamedTuple):
    reservation: Reservation
    users: str
    overlap: bool
    comment: str


def told_apart(listed: Iterable[Listed]) -> Reservations:
    spares = pause = guard = None
    last_spares = frozenset[str]()
    fences: dict[str, Fence] = {}
    moves: dict[str, Fence] = {}
    foreign: dict[str, Reservation] = {}
    closed: dict[str, Closure] = {}
    for each, users, overlap, comment in listed:
        if fence := read_fence(each.name, users, each.nodes, each.end, overlap, comment):
            (moves if fence.serves else fences)[fence.job] = fence
        elif each.name == PAUSE:
            pause = comment
        elif each.name == SPARES:
            spares = each
        elif each.name == LAST_SPARES:
            last_spares = each.nodes
        elif each.name == GUARD:
            guard = read_guard(each.nodes, each.end, comment)
        else:
            foreign[each.name] = each
            if closure := read_closure(each.name, each.nodes, comment):
                closed[closure.rack] = closure
    return Reservations(spares, fences, foreign, pause, moves, closed, guard, last_spares)
