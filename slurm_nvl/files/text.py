"""Text files in, whatever editor saved them; text files out, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import select
import stat
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.model.errors import FileError

MAX_BYTES = 8 * 2**20

_PIPE_WAIT = 3  # seconds
# Offered every encoding that it knows, charset-normalizer misreads cp1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


@contextlib.contextmanager
def file_errors(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot {verb} it: {error.strerror}") from None


def is_special(path: Path) -> bool:
    """Whether a folder, a pipe or the like is there. Opening a pipe waits for its other end."""
    return os.path.exists(path) and not os.path.isfile(path)


def refuse_special(path: Path) -> None:
    if is_special(path):
        raise FileError(path, "it is not a regular file: move it away")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with ``\\n`` line ends and no byte-order mark."""
    from charset_normalizer import from_bytes  # here, since many callers of this module only write

    with file_errors(path, "read"), open(path, "rb", opener=_open_at_once) as file:
        too_large = os.fstat(file.fileno()).st_size > max_bytes
        data = _await_a_writer(path, file.fileno())
        data += b"" if too_large else file.read(max_bytes + 1)
    if too_large or len(data) > max_bytes:
        raise FileError(path, f"it is over the limit of {max_bytes // 2**20} MiB: split it")
    # Host lists and tables do not look like prose, so the threshold rules no encoding out for that.
    match = from_bytes(
        data, steps=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise FileError(path, "this is not a text file: save it as UTF-8 text")
    return re.sub(r"\r+\n|\r", "\n", text.removesuffix("\x1a").replace("\ufeff", ""))


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _await_a_writer(path: Path, descriptor: int) -> bytes:
    """Refuse a pipe that no program opens, make reads block again, and return any byte read."""
    first = b""
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        if not waiting.poll(1000 * _PIPE_WAIT):
            with contextlib.suppress(BlockingIOError):  # its writer is only slow
                if not (first := os.read(descriptor, 1)):
                    raise FileError(path, "it is a pipe that nothing writes to: give a file")
    os.set_blocking(descriptor, True)
    return first


def undecorated(text: str) -> str:
    """Remove a terminal's colours and Markdown's code fences. Lines keep their numbers."""
    if "\x1b" not in text and "```" not in text:
        return text
    return re.sub(r"\x1b\[[0-9;]*[mK]|^```.*", "", text, flags=re.M)


def write_text(path: Path, text: str, mode: int = 0o644) -> None:
    write_bytes(path, text.encode(), mode)


def write_bytes(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Replace the file in one step. An existing file keeps its mode and, if we may, its owner."""
    with file_errors(path, "write"):
        if path.exists() and not path.is_file():  # /dev/stdout, a pipe, or a mistaken directory
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data, mode)


def _replace(path: Path, data: bytes, mode: int) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                old = path.stat()
                mode = stat.S_IMODE(old.st_mode)
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
