"""The messages among the parts of a kept folder, which all run as the job's owner.

They are apart from protocol.py, as every job's exit imports that. Each is a line of JSON: the name
of its type, and its fields.
"""

import json
from typing import NamedTuple, get_args

from slurm_nvl.model.keep_record import Address

# From the coordinator to the keepers, through the input of their step, so Slurm vouches for them.
# An order that has an `order` number is answered with Done.


class Begin(NamedTuple):
    """Make the folder, or take it over. It is answered with Ready or Unusable."""

    folder: str
    secret: str
    record: str  # a path, which whoever sees the job end removes


class Peers(NamedTuple):
    nodes: list[str]  # by rank
    partners: list[int]  # by rank: the rank whose node has a copy of its files
    addresses: dict[str, Address]  # by node, also of those that the job has left


class Restore(NamedTuple):
    """Empty these ranks' folders, and fill them from a generation. With 0 they stay empty."""

    order: int
    generation: int
    holders: list[tuple[int, list[str]]]  # each rank, and the nodes to ask for its files


class Cut(NamedTuple):
    """Count changes from the state last reported, and keep that state as a generation if not 0."""

    order: int
    generation: int


class Copy(NamedTuple):
    """Fetch a generation from the ranks whose partner this node is."""

    order: int
    generation: int


class Prune(NamedTuple):
    """Remove the copies of all other generations."""

    generations: list[int]
    also_strays: bool  # and those that this node has only from before the last restart


class Quit(NamedTuple):
    succeeded: bool  # the script has. A node that no watcher would clean then removes the folder


class LastLook(NamedTuple):
    """The work has saved and ended, so report Still with no further wait."""

    order: int


# From a keeper to the coordinator, through the step's output. Slurm mixes lines of over 1 kB.


class Ready(NamedTuple):
    node: str
    host: str
    port: int


class Unusable(NamedTuple):
    """The node has no folder that files could be kept in."""

    node: str
    why: str
    exposed: bool  # another user could read or write what the job puts at that path


class Changing(NamedTuple):
    """The job is writing to its folder."""

    node: str
    base: int  # the order of the last Cut that the keeper has had


class Still(NamedTuple):
    """The job has stopped writing, and this is what has changed since that Cut."""

    node: str
    base: int
    added: dict[str, int]  # finished files, by the shape of their names
    removed: bool  # a file has been deleted or replaced
    saves_gone: int  # that have come, and been replaced by the next
    save_name: str  # the same on all nodes for one save, if its files are numbered; else empty
    saved: float  # when the last change was seen
    size: int  # of all finished files, in bytes


class Done(NamedTuple):
    node: str
    order: int  # 0 if the node has dropped its copies by itself
    problem: str = ""


CHANGED = "the job has gone on writing"  # the problem of a Cut that came too late


# Over TCP, once each side has shown that it knows the job's secret.


class Wanted(NamedTuple):
    """To a node that holds files. It answers with their list, and then sends those asked for."""

    generation: int
    rank: int


class Release(NamedTuple):
    """To a node that the job has left: its folder is no longer needed."""


class Start(NamedTuple):
    """From the runner or nvl-srun to the coordinator: work is about to start."""

    nodes: list[str]  # all working nodes, by rank
    ranks: list[int]  # those of the work
    again: bool  # it has been stopped, so that it must find the files of one save
    path_is_fixed: bool  # the script runs on, and so cannot be given another folder


class Started(NamedTuple):
    """The answer to Start."""

    path: str  # for the job's variable. Empty if there is none that it could safely use
    whole: bool  # every rank has the files of one save, or every folder is empty


class Stopped(NamedTuple):
    """Likewise: the work has ended, and nothing is kept until the next Start.

    A writer that is killed leaves a closed file too. Only a save at the checkpoint signal is kept.
    """

    failed: bool  # or else the script goes on, and so does the keeping
    has_a_signal: bool  # that it checkpoints on


class Finish(NamedTuple):
    """From the runner: the script has ended. The coordinator answers by ending."""

    succeeded: bool


Message = (
    Begin | Peers | Restore | Cut | Copy | Prune | Quit | LastLook
    | Ready | Unusable | Changing | Still | Done
    | Wanted | Release | Start | Started | Stopped | Finish
)  # fmt: skip
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return f"{json.dumps([type(message).__name__, *message])}\n".encode()


def decode(line: bytes) -> Message | None:
    """Return the message, or None for any other line, such as one of a site's TaskProlog."""
    try:
        name, *fields = json.loads(line)
        message: Message = _TYPES[name](*fields)
    except (ValueError, TypeError, KeyError):
        return None
    return message
