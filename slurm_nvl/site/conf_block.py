"""Our lines in slurm.conf, added so that taking them out leaves the file as it was, to the byte.

They go at the end, between two comments. A line of the site's that one of them replaces is
commented out with a prefix of ours. Such a line in an included file is left alone: Slurm takes the
last value, and logs that the key is repeated. doctor fails if the site then changes that line.
"""

from __future__ import annotations

import re
from pathlib import Path

from slurm_nvl.files import slurmconf
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError
from slurm_nvl.site.changes import Change, writing
from slurm_nvl.topology.store import content

_BEGIN = "\n# Added by slurm-nvl init. 'slurm-nvl uninstall' takes these lines out.\n"
_END = "# End of slurm-nvl's lines.\n"
_COMMENTED_OUT = "#before-slurm-nvl# "
_BLOCK = re.compile(f"{re.escape(_BEGIN)}(.*?){re.escape(_END)}".replace("\\\n", "\r?\n"), re.S)
_LISTS = ("jobsubmitplugins", "clifilterplugins", "schedulerparameters")
_KEYS = (*_LISTS, "topologyplugin", "jobfileappend")


def _text_without_ours(path: Path) -> str:
    """Return the file's text without our lines, decoded as Latin-1 so that every byte survives.

    Lines that the site has put inside our block are kept.
    """

    def foreign(block: re.Match[str]) -> str:
        lines = block[1].splitlines(keepends=True)
        ours = re.compile(f"({'|'.join(_KEYS)})=|((task)?epilog\\w*=(\\S*/)?|include )nvl-", re.I)
        kept = "".join(line for line in lines if not ours.match(line))
        # The block's first line break may be the only one between its neighbours.
        joins = block.end() < len(block.string) and not block.string[: block.start()].endswith("\n")
        return f"\n{kept}" if kept or joins else ""

    text = _BLOCK.sub(foreign, content(path).decode("latin-1"))
    return re.sub(f"^{_COMMENTED_OUT}", "", text, flags=re.M)


def removing(folder: Path) -> list[Change]:
    path = folder / "slurm.conf"
    return writing(path, _text_without_ours(path).encode("latin-1")) if path.exists() else []


def lines_left(folder: Path) -> list[slurmconf.Line]:
    """Return the lines that slurm.conf will have without our block."""
    path = folder / "slurm.conf"
    return list(slurmconf.lines(path, _text_without_ours(path).replace("\r", "")))


def includes_left(folder: Path) -> list[Path]:
    path = folder / "slurm.conf"
    return slurmconf.included(path, _text_without_ours(path).replace("\r", ""))


def is_present(folder: Path) -> bool:
    return bool(_BLOCK.search(content(folder / "slurm.conf").decode("latin-1")))


def adding(folder: Path, lines: list[str]) -> list[Change]:
    path = folder / "slurm.conf"
    if "\0" in read_text(path) or b"\0" in content(path):
        raise FileError(path, "Slurm cannot read this encoding: save it as UTF-8")
    text = _text_without_ours(path)
    added = _lacking(lines, path, text.replace("\r", ""))
    for key in (line.partition("=")[0] for line in added if "=" in line):
        if key != "Epilog":
            alone = rf"^(?=[ \t]*{key}[ \t]*=[ \t]*[^\s\\#]*[ \t]*(#.*)?\r?$)"
            text = re.sub(alone, _COMMENTED_OUT, text, flags=re.M | re.I)
    block = "".join([_BEGIN, *(f"{line}\n" for line in added), _END]) if added else ""
    return writing(path, text.encode("latin-1") + block.encode())


def missing(folder: Path, lines: list[str]) -> list[str]:
    """Return those of the lines that slurm.conf lacks, each merged with the site's own values."""
    path = folder / "slurm.conf"
    return _lacking(lines, path, read_text(path) if path.exists() else "")


def _lacking(lines: list[str], path: Path, text: str) -> list[str]:
    present, lacking = list(slurmconf.lines(path, text)), []
    for line in lines:
        key, _, value = line.partition("=")
        old = [each.values[key.lower()] for each in present if key.lower() in each.values]
        if line.startswith("Include "):
            if path.with_name(line.split()[1]) not in slurmconf.included(path, text):
                lacking.append(line)
        elif key == "Epilog":  # of which Slurm takes several
            if value not in old:
                lacking.append(line)
        elif (merged := _merged(key, value, old[-1] if old else "")) not in old[-1:]:
            lacking.append(f"{key}={merged}")
    return lacking


def _merged(key: str, value: str, old: str) -> str:
    """Return the value to write: ours, or the site's list with our option added if it lacks it."""
    if key.lower() not in _LISTS or not old:
        return value
    names = [item.partition("=")[0].rpartition("/")[2].lower() for item in old.split(",")]
    return old if value.partition("=")[0] in names else f"{old},{value}"
