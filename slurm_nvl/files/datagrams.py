"""The datagrams of model/protocol.py as bytes: a MessagePack array of a type's name and fields."""

from __future__ import annotations

from typing import Any, get_args

import msgspec

from slurm_nvl.model.protocol import Datagram

LONGEST = 8192  # bytes

_TYPES = {kind.__name__: kind for kind in get_args(Datagram)}
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(list[Any])


def encode(message: Datagram) -> bytes:
    return _encoder.encode([type(message).__name__, *message])


def decode(datagram: bytes) -> Datagram | None:
    """Return the message, or None for anything else that has reached the port."""
    try:
        name, *fields = _decoder.decode(datagram)
        kind = _TYPES[name]
        # A later release may send more fields.
        message: Datagram = msgspec.convert(fields[: len(kind._fields)], kind)
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError):
        return None
    return message
