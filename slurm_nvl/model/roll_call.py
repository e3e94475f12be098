"""The datagrams of the roll call, by which the daemon misses a dead node long before Slurm would.

A node that is cut off looks dead, and its tasks would go on writing beside the job's next run. So
each node holds a lease. The daemon renews it by a Call, and failing that the node's rack-mates do,
by a Pong. A node whose lease runs out stops its jobs (policy/drains/contact.py), and only then may
the daemon restart them elsewhere (policy/drains/roll.py).

Each watcher listens at the port number that its node's slurmd has for TCP. A stamp is a reading of
the sender's own monotonic clock, and is only ever given back to it, so no clocks need agree.
"""

from __future__ import annotations

import msgspec

# In seconds:
INTERVAL = 1  # between calls
LEASE = 3.25  # from a stamp that has come back. The daemon's come back one call later
STOPS_WITHIN = LEASE + 0.5  # of the last time that anyone reached the node
# The daemon's trust in a node's promise to stop ends this long after it last heard most of the
# rack. A node keeps the promise for longer, until most of its rack has had no call for DAEMON_GONE.
RACK_LOST, DAEMON_GONE = 10, 15

LONGEST = 8192  # bytes


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Call(_Message, frozen=True):
    """From the daemon to a node."""

    token: str  # new for each round, so that only a node which was called can answer
    stamp: float  # of the last answer that the daemon has had from it
    # The ids of the jobs that the daemon knows there, if it would restart them all. Otherwise it
    # leaves the node to Slurm, and nothing is to be stopped.
    restartable: tuple[str, ...] | None
    out: bool = False  # it is down, or drained for its silence: it is to ask Slurm about that
    missed: tuple[str, ...] = ()  # rack-mates that it is to try to reach
    dismissed: tuple[str, ...] = ()  # those whose jobs Slurm has ended, and that get no more Pongs


class Present(_Message, frozen=True):
    """A node's answer to the daemon."""

    token: str
    node: str  # as it may answer through another interface than the one that was called
    stamp: float
    will_stop: bool  # its jobs, if its lease runs out
    reached: tuple[str, ...] = ()  # rack-mates, within STOPS_WITHIN


class Ping(_Message, frozen=True):
    """From a node that misses the daemon to each of its rack-mates."""

    node: str
    # None once it has stopped its jobs and until it hears an answer. Such a Ping renews no lease,
    # and does not show the node to be in reach, as it may be able to send and not to receive.
    stamp: float | None


class Pong(_Message, frozen=True):
    """A rack-mate's answer."""

    node: str
    stamp: float | None
    unheard_for: float  # seconds since the daemon last heard that rack-mate, as far as it knows


Message = Call | Present | Ping | Pong

encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def decode(datagram: bytes) -> Message | None:
    """Return the message, or None for anything else that has reached the port."""
    try:
        return _decoder.decode(datagram)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
