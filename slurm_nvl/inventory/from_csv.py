"""A table with a node column and a rack column, from a spreadsheet or from NetBox."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.inventory.placeholders import is_blank, is_catch_all, without_catch_alls
from slurm_nvl.inventory.roles import Roles
from slurm_nvl.inventory.table import Row, Table, find_table, letters
from slurm_nvl.model.errors import FileError, suggest

# Each column's headings, best first.
NODE = (
    *("node", "nodes", "nodename", "nodelist", "hostname", "hostnames", "host", "hosts"),
    *("devicename", "device", "server", "servername", "name"),
)
_RACK = (
    *("rack", "racks", "rackname", "rackid", "rackno", "racknumber"),
    *("block", "blockname", "cabinet"),
)
_DOMAIN = ("nvlinkdomain", "nvldomain")
_GROUP = ("rackgroup", "group", "scalableunit")
_ROLE = ("role", "devicerole")
_SPACES = re.compile("[ \N{NO-BREAK SPACE}]+")


def read(path: Path, text: str, where: Mapping[str, str]) -> Source | None:
    table = find_table(path, text, NODE, _RACK + _DOMAIN)
    if table is None:
        return None
    source = Source()
    source.entries = _entries(table, _trays(table, where, source.notes), source.notes)
    return without_catch_alls(source)


def _column(table: Table, names: tuple[str, ...]) -> int:
    """Return a column's index, or -1 if it is missing: there every row has an empty cell."""
    found = table.column(*names)
    return -1 if found is None else found


def _trays(table: Table, where: Mapping[str, str], notes: list[str]) -> Iterator[Row]:
    """Yield the rows that `where` picks, less other equipment's unless it names roles."""
    wanted: dict[int, set[str]] = {}
    for heading, values in where.items():
        column = table.column(letters(heading))
        if column is None:
            problem = f"there is no column {heading!r} to pick rows by"
            raise FileError(table.path, f"{problem}: {suggest(heading, table.header)}", table.line)
        wanted[column] = {value.strip().lower() for value in values.split(",")}
    role, node, rack, domain = (_column(table, names) for names in (_ROLE, NODE, _RACK, _DOMAIN))
    roles = Roles()
    for line, cells in table.rows():
        if wanted and any(cells[at].lower() not in values for at, values in wanted.items()):
            continue
        in_rack = bool(cells[rack] or cells[domain])
        if role < 0 or role in wanted or roles.takes(cells[role], cells[node], in_rack):
            yield line, cells
    notes += [*table.notes, *roles.in_words()]


def _entries(table: Table, rows: Iterator[Row], notes: list[str]) -> Iterator[Entry]:
    node, rack, domain, group = (_column(table, names) for names in (NODE, _RACK, _DOMAIN, _GROUP))
    # In NetBox a rack's name is unique only within its site and location.
    site = _column(table, ("site",))
    location = _column(table, ("location",)) if site >= 0 and _column(table, _ROLE) >= 0 else -1
    names: dict[str, tuple[str, tuple[str, str], int]] = {}  # as given: block, site, first line
    given: dict[str, str] = {}
    joined: dict[str, bool] = {}  # is the cabinet part of a named domain?
    for line, cells in rows:
        for column in (node, domain, group):
            if is_blank(cells[column]):
                cells[column] = ""
        label, at = cells[domain] or cells[rack], (cells[site], cells[location])
        if not (cells[node] and label):
            what = "rack" if cells[node] else "node"
            problem = f"this row ({max(cells, key=len)[:40]!r}) has no {what}"
            fix = "fill it in, remove the row, or pick rows with --where"
            raise FileError(table.path, f"{problem}: {fix}", line)
        if is_catch_all(label):
            yield Entry(label, cells[node], table.path, line)
            continue
        has_domain = bool(cells[domain])
        if cells[rack] and joined.setdefault(cells[rack], has_domain) != has_domain:
            problem = f"only some rows of rack {cells[rack][:80]!r} have an NVLink domain"
            raise FileError(table.path, f"{problem}: fill in all or none", line)
        if label not in names:
            names[label] = _SPACES.sub("-", label), at, line
            if (other := given.setdefault(names[label][0], label)) != label:
                problem = f"rack {label[:80]!r} is also spelled {other[:80]!r}: use one spelling"
                raise FileError(table.path, problem, line)
        name, first_at, first_line = names[label]
        if any(here and there and here != there for here, there in zip(at, first_at, strict=True)):
            problem = f"rack {label[:80]!r} is at another site or location on line {first_line}"
            raise FileError(table.path, f"{problem}: rename one, or pick one with --where", line)
        yield Entry(name, cells[node], table.path, line, cells[group])
    if changed := [(label, name) for name, label in given.items() if name != label]:
        notes.append("block names have no spaces, so rack {!r} is block {}".format(*changed[0]))
