"""The #SBATCH and #NVL lines at the top of a batch script."""

from __future__ import annotations

import os

from slurm_nvl.model import watch
from slurm_nvl.model.errors import FileError, UsageError
from slurm_nvl.submit import hints
from slurm_nvl.submit.options import CommandLine, Component, Unreadable, find_program
from slurm_nvl.submit.tools import Tool

MAX_BYTES = 64 * 2**20


def load(command: list[str]) -> tuple[str, bytes]:
    """Return the script's name and text.

    Reading a pipe uses it up, so sbatch is then given a copy in memory: as standard input, or as a
    /dev/fd path that replaces the script's in `command`.
    """
    at = int(command[:1] == ["--"])
    path = command[at] if command[at:] else None
    path = path and (find_program(path, os.R_OK) or path)
    name = path or "standard input"
    try:
        with open(path or 0, "rb", closefd=bool(path)) as file:
            text = file.read(MAX_BYTES + 1)
            lasting = path and os.path.isfile(path)
    except OSError as error:
        raise Unreadable(f"{name}: cannot read the script: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise FileError(name, "a script over 64 MiB is refused: move its data to another file")
    if not lasting:
        descriptor = os.memfd_create("script", 0)
        with open(descriptor, "wb", closefd=False) as copy:
            copy.write(text)
        os.lseek(descriptor, 0, os.SEEK_SET)
        if path:
            command[at] = f"/dev/fd/{descriptor}"
        else:
            os.dup2(descriptor, 0)
    return name, text


def directives(tool: Tool, name: str, script: bytes) -> list[Component]:
    """Parse the directives down to the first command, as sbatch does. A later hint is an error."""
    words: list[list[str]] = [[]]
    found: list[hints.Hints] = [{}]
    watched: watch.Flags = {}
    in_header = True
    for number, raw in enumerate(script.splitlines(), 1):
        line = os.fsdecode(raw).removeprefix("\ufeff")
        try:
            if line.lstrip().startswith("#NVL") and line.lstrip()[4:5] in " \t-":
                if in_header:
                    flags, rest = watch.take_from_line(line.lstrip()[4:])
                    watched |= flags
                    found[-1] |= _hints(rest)
                elif "--nvl" in line:
                    raise UsageError("this #NVL line is below the first command: move it up")
            elif in_header and line.startswith(("#SBATCH", "#SLURM")):
                given = _split(line[7 if line.startswith("#SBATCH") else 6 :])
                if given and given[0].lower() in ("hetjob", "packjob"):
                    words, found, given = [*words, []], [*found, {}], given[1:]
                if any(word.startswith("--nvl-") for word in given):
                    raise UsageError("sbatch rejects our flags: put them on a #NVL line")
                words[-1] += given
            elif line.strip() and not line.lstrip().startswith("#"):
                in_header = False
                if b"#NVL" not in script:
                    break
        except Unreadable as error:
            raise Unreadable(f"{name}:{number}: {error}") from None
        except UsageError as error:
            raise FileError(name, str(error), number) from None
    components = [CommandLine(tool, given).components[0] for given in words]
    for component, given_hints in zip(components, found, strict=True):
        component.hints = given_hints
    components[0].watch = watched
    return components


def _hints(text: str) -> hints.Hints:
    found: hints.Hints = {}
    queue = iter(text.partition("#")[0].replace('"', "").replace("'", "").split())
    for word in queue:
        found |= hints.read_flag(word, queue)
    return found


def _split(text: str) -> list[str]:
    """Split a directive into words. Unlike in a shell, a # inside a word starts a comment too."""
    words, quote, letters = [""], "", iter(text)
    for letter in letters:
        if letter == "\\":
            words[-1] += next(letters, "")
        elif letter == quote or (not quote and letter in "\"'"):
            quote = "" if quote else letter
        elif not quote and letter == "#":
            break
        elif not quote and letter.isspace():
            words.append("")
        else:
            words[-1] += letter
    if quote:
        raise Unreadable("a quote is not closed: close it")
    return [word for word in words if word]
