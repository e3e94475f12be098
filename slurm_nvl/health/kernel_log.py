"""Reading /dev/kmsg, or a log file that may be truncated or rotated, in constant memory."""

from __future__ import annotations

import codecs
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.files.text import file_errors, undecorated
from slurm_nvl.health import kernel_messages
from slurm_nvl.health.xid import about_a_process, signal_in, withdrawn_by
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.rules import Signal

_CHUNK = 2**18
_LONGEST_LINE = 2**13
_TAIL = 64
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]+")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()  # as in a log that was pasted from a page
_STARTS = (b"NVRM:", b"Linux version", *kernel_messages.STARTS)
_BOOT = re.compile(r"(?:^|[];:]\s*)Linux version \d+\.\d+")


@dataclass
class Reading:
    signals: dict[str, Signal] = field(default_factory=dict)  # one of each name
    rebooted: bool = False  # the log shows a boot, and the signals are those after it


class KernelLog:
    """A kernel log. `position` is where the last reading stopped, as text for a later run."""

    def __init__(self, path: Path, position: str = "") -> None:
        self.path, self.position = path, position
        self._device: int | None = None

    def read(self, to_the_end: bool = False) -> Reading:
        """Read what is new. Unless `to_the_end`, an unfinished last line is left for next time."""
        reading, rest = Reading(), b""
        with file_errors(self.path, "read"):
            for chunk in self._chunks(to_the_end):
                data = rest + chunk
                if _NO_BREAK_SPACE[:1] in data:  # one byte is far quicker to look for than two
                    data = data.replace(_NO_BREAK_SPACE, b" ")
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                _scan(data, end, reading)
                rest = data[end:][-_LONGEST_LINE:]
        if to_the_end:
            _scan(rest, len(rest), reading)
        return reading

    def close(self) -> None:
        if self._device is not None:
            os.close(self._device)
            self._device = None

    def _chunks(self, to_the_end: bool) -> Iterator[bytes]:
        if self._device is None and stat.S_ISCHR(self.path.stat().st_mode):
            self._device = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        if self._device is not None:
            return self._records(self._device)
        return self._whole() if to_the_end else self._appended()

    def _records(self, device: int) -> Iterator[bytes]:
        """Yield the device's new records. The kernel gives one a read, numbered from the boot."""
        last = int(self.position) if self.position.isdigit() else -1
        while True:
            try:
                record = os.read(device, _LONGEST_LINE)
            except BrokenPipeError:  # unread records were overwritten; go on with the next
                continue
            except BlockingIOError:
                return
            if not (head := re.match(rb"(\d+),(\d+),", record)):
                return
            if int(head[2]) > last:
                self.position = head[2].decode()
                # A priority of 8 or more means that a program wrote the record, not the kernel.
                # Only lines that we have rules for are read: others may quote a user's text.
                if int(head[1]) < 8 and record.partition(b";")[2].startswith(_STARTS):
                    yield record

    def _whole(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            start = file.peek(_LONGEST_LINE)[:_LONGEST_LINE]
            chunks = iter(lambda: file.read(_CHUNK), b"")
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                chunks = map(str.encode, codecs.iterdecode(chunks, "utf-16", "replace"))
            elif len(_NOT_TEXT.findall(start)) > len(start) / 25:
                raise FileError(self.path, "this is not text: unpack it, or save it as UTF-8")
            yield from chunks

    def _appended(self) -> Iterator[bytes]:
        """What was added to a plain file since `position`.

        That is an offset and the bytes just before it. If those bytes have changed, the file was
        rotated or truncated, and is read from its start.
        """
        found = re.fullmatch(r"([0-9]{1,18}):((?:[0-9a-f]{2})*)", self.position)
        offset, tail = (int(found[1]), bytes.fromhex(found[2])) if found else (0, b"")
        with open(self.path, "rb", buffering=0) as file:
            if os.pread(file.fileno(), len(tail), max(offset - len(tail), 0)) != tail:
                offset = 0
            done = file.seek(offset)
            while chunk := file.read(_CHUNK):
                end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                done, offset = offset + end if end else done, offset + len(chunk)
                yield chunk
            tail = os.pread(file.fileno(), min(done, _TAIL), max(done - _TAIL, 0))
        self.position = f"{done}:{tail.hex()}"


def _scan(data: bytes, end: int, reading: Reading) -> None:
    start = 0
    for line, after in _lines_with(b"Linux version", data, 0, end):
        boot = _BOOT.search(line)
        if boot and not about_a_process(line[: boot.start() + 1]):
            reading.signals.clear()
            reading.rebooted, start = True, after
    for line, _ in _lines_with(b"NVRM:", data, start, end):
        if signal := signal_in(line):
            for name in withdrawn_by([signal.name]):
                reading.signals.pop(name, None)
            reading.signals.setdefault(signal.name, signal)
    for word in kernel_messages.WORDS:
        for line, _ in _lines_with(word, data, start, end):
            if signal := kernel_messages.signal_in(line):
                reading.signals.setdefault(signal.name, signal)


def _lines_with(word: bytes, data: bytes, start: int, end: int) -> Iterator[tuple[str, int]]:
    """Yield each line with `word`, and its end. No other line is decoded, or even split off."""
    while (at := data.find(word, start, end)) >= 0:
        first = max(start, data.rfind(b"\n", start, at) + 1)
        first = max(first, data.rfind(b"\r", first, at) + 1)
        start = end if (stop := data.find(b"\n", at, end)) < 0 else stop
        start = start if (stop := data.find(b"\r", at, start)) < 0 else stop
        yield undecorated(data[first:start].decode("utf-8-sig", "replace")), start
