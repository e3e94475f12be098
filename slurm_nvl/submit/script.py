"""The #SBATCH and #NVL lines at the top of a batch script."""

from __future__ import annotations

import re
import shlex

from slurm_nvl.core.errors import FileError, UsageError
from slurm_nvl.submit import options

_DIRECTIVE = re.compile(r"#SBATCH|#SLURM")
_HINT = re.compile(r"\s*#NVL(?=\s|-|$)")
_NEXT_COMPONENT = re.compile(r"\s*(hetjob|packjob)\b", re.I)


def directives(name: str, script: bytes) -> options.CommandLine:
    """Read as sbatch does: down to the first command. A hint below that is an error."""
    found = options.CommandLine()
    words: list[str] = []
    in_header = True
    for number, raw in enumerate(script.splitlines(), 1):
        line = raw.decode(errors="surrogateescape").removeprefix("\ufeff")
        try:
            if hint := _HINT.match(line):
                if in_header:
                    found.hints |= _hints(line[hint.end() :])
                elif "--nvl" in line:
                    raise UsageError("this #NVL line is below the first command: move it up")
            elif in_header and (directive := _DIRECTIVE.match(line)):
                text = line[directive.end() :]
                found.heterogeneous |= bool(_NEXT_COMPONENT.match(text))
                words += _split(text) if not _NEXT_COMPONENT.match(text) else []
                if any(word.startswith("--nvl") for word in _split(text)[:1]):
                    raise UsageError("sbatch rejects our flags: start this line with #NVL")
            elif line.strip() and not line.lstrip().startswith("#"):
                in_header = False
        except UsageError as error:
            raise FileError(name, str(error), number) from None
    try:
        found.options = options.parse(words).options
    except UsageError as error:
        raise FileError(name, f"in its #SBATCH lines, {error}") from None
    return found


def _hints(text: str) -> dict[str, str]:
    line = options.parse(_split(text))
    if stray := [*line.passed, *line.rest, *["--nvl-explain"] * ("explain" in line.hints)]:
        raise UsageError(f"{stray[0]!r} is not a hint: write one such as '#NVL --nvl-ep=32'")
    return line.hints


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text.rstrip().removesuffix("\\"), comments=True)
    except ValueError:
        raise UsageError("a quote is not closed: close it") from None
