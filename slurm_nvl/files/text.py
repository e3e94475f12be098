"""Text files in, whatever editor saved them; text files out, whole or not at all."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.model.errors import FileError

MAX_BYTES = 8 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextlib.contextmanager
def file_errors(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot {verb} it: {error.strerror}") from None


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with ``\\n`` line ends and no byte-order mark."""
    with file_errors(path, "read"), open(path, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > max_bytes
        data = b"" if too_large else file.read(max_bytes + 1)
    if too_large or len(data) > max_bytes:
        raise FileError(path, f"it is over the limit of {max_bytes // 2**20} MiB: split it")
    text = _decode(data)
    if text is None:
        raise FileError(path, "this is not a text file: save it as UTF-8 text")
    return re.sub(r"\r+\n|\r", "\n", text.removesuffix("\x1a").replace("\ufeff", ""))


def _decode(data: bytes) -> str | None:
    encodings = [name for mark, name in _MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252", "latin-1"]:
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            return None if "\0" in text else text
    return None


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
