"""TCP connections among the parts of one job. Each side shows that it knows the job's secret."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from slurm_nvl.model.keep_protocol import Message, decode, encode
from slurm_nvl.model.keep_record import Address

# In seconds:
_CONNECTS_WITHIN = 2
_LONGEST_STALL = 10  # of any read or write, also by a program that is given the connection
_GLANCE = 0.05
_MOST_SERVED = 64  # connections at once

Handler = Callable[[Message, Connection], None]


def ask(address: Address, secret: str, message: Message, patience: float = 0) -> Connection:
    """Connect, and send the message. A refusal is tried again for `patience` seconds."""
    deadline = time.monotonic() + patience
    while True:
        try:
            connected = socket.create_connection((address[0], address[1]), _CONNECTS_WITHIN)
            break
        except ConnectionRefusedError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_GLANCE)
    connection = _authenticated(connected, address, secret, answer_challenge, deliver_challenge)
    connection.send_bytes(encode(message))
    return connection


def receive(connection: Connection) -> bytes:
    try:
        return connection.recv_bytes()
    except EOFError:
        raise ConnectionError("the other side hung up") from None


def serve(secret: str, handle: Handler, address: Address | None = None) -> Address:
    """Hand each request to `handle` in a thread, for ever. Return the address, by default new."""
    host, port = address or (socket.gethostname(), 0)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, dualstack_ipv6=both)
    own, turns = (host, listener.getsockname()[1]), threading.Semaphore(_MOST_SERVED)

    def answer(accepted: socket.socket) -> None:
        try:
            with _authenticated(accepted, own, secret, deliver_challenge, answer_challenge) as peer:
                if (message := decode(receive(peer))) is not None:
                    handle(message, peer)
        except OSError:
            pass  # the other side sees it too
        finally:
            turns.release()

    def accept_forever() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                accepted = listener.accept()[0]
                turns.acquire()
                threading.Thread(target=answer, args=(accepted,), daemon=True).start()

    threading.Thread(target=accept_forever, daemon=True).start()
    return own


def _authenticated(
    connected: socket.socket,
    server: Address,
    secret: str,
    *challenges: Callable[[Connection, bytes], None],
) -> Connection:
    """Return the connection once both challenges are met.

    The key has the server's address, so whoever takes a dead one's port cannot relay to another.
    """
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for limit in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connected.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", _LONGEST_STALL, 0))
    connection = Connection(connected.detach())
    try:
        for challenge in challenges:
            challenge(connection, os.fsencode(f"{secret} {server[0]} {server[1]}"))
    except (AuthenticationError, AssertionError, EOFError, OSError) as error:
        connection.close()
        raise ConnectionError("the other side is no part of this job") from error
    return connection
