"""The topology file beside slurm.conf, and its earlier versions.

NAME.pending is the old content while the controller has yet to take the new. It then becomes
NAME.N.bak. An empty copy of topology.yaml stands for no such file.
"""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.files import yamltree
from slurm_nvl.files.text import file_errors, read_text, write_bytes
from slurm_nvl.inventory import from_slurm
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import Topology
from slurm_nvl.topology import lint, parse, render

CONF, YAML = "topology.conf", "topology.yaml"

_BACKUP = re.compile(r"(topology\.(?:conf|yaml))\.([0-9]{1,9})\.bak")


@dataclass(frozen=True)
class TopologyFile:
    path: Path

    @property
    def is_yaml(self) -> bool:
        return self.path.name == YAML

    @property
    def pending(self) -> Path:
        return self.path.with_name(f"{self.path.name}.pending")

    def topology(self, copy: Path | None = None) -> Topology:
        """Return the topology that Slurm reads with this file, or with `copy` in its place."""
        text = read_text(copy or self.path) if (copy or self.path).exists() else ""
        if self.is_yaml and not text:
            return TopologyFile(self.path.with_name(CONF)).topology()
        return (parse.parse_yaml if self.is_yaml else parse.parse_conf)(copy or self.path, text)

    def render(self, topology: Topology) -> bytes:
        if not self.is_yaml:
            return render.render_conf(topology).encode()
        old_text = read_text(self.path) if self.path.exists() else ""
        top = yamltree.parse(self.path, old_text)
        if top and not from_slurm.block_topology(top):
            raise top.error(
                "it has no block topology: add one, and either give it 'cluster_default: true' "
                "or name it as the Topology of the racks' partitions"
            )
        return render.render_yaml(topology, self.path, old_text).encode()

    def begin(self, data: bytes, if_missing: bytes = b"") -> None:
        """Replace the file, keeping the old content until `commit` or `abort`."""
        self._copy(content(self.path) or if_missing, self.pending)
        self._write(data)

    def commit(self) -> Path | None:
        """Keep the new content. Return the old one's backup, if there was anything to back up."""
        old = content(self.pending)
        if old == content(self.path) or not (old or self.is_yaml):
            _remove(self.pending)
            return None
        folder = self.path.parent
        number = max((number for number, _, _ in backups(folder)), default=0) + 1
        with file_errors(self.pending, "rename"):
            return self.pending.rename(folder / f"{self.path.name}.{number}.bak")

    def commit_rollback(self, backup: Path) -> Path:
        """Keep the restored content and delete its backup. Return the copy of what was undone."""
        with file_errors(self.pending, "rename"):
            undone = self.pending.rename(self.pending.with_suffix(".undone"))
        _remove(backup)
        return undone

    def abort(self) -> Path:
        """Put the old content back. Return the copy of what that replaces."""
        undone = self.pending.with_suffix(".undone")
        if (old := content(self.pending)) != content(self.path):
            self._copy(content(self.path), undone)
            self._write(old)
        _remove(self.pending)
        return undone

    def _write(self, data: bytes) -> None:
        if data:
            write_bytes(self.path, data)
        else:
            _remove(self.path)

    def _copy(self, data: bytes, to: Path) -> None:
        mode = stat.S_IMODE(self.path.stat().st_mode) if self.path.exists() else 0o644
        write_bytes(to, data, mode)


def content(path: Path) -> bytes:
    with file_errors(path, "read"):
        return path.read_bytes() if path.exists() else b""


def _remove(path: Path) -> None:
    with file_errors(path, "remove"):
        path.unlink(missing_ok=True)


def backups(folder: Path) -> Iterator[tuple[int, Path, TopologyFile]]:
    for path in folder.glob("topology.*.bak"):
        if found := _BACKUP.fullmatch(path.name):
            yield int(found[2]), path, TopologyFile(folder / found[1])


def last_backup(folder: Path) -> tuple[TopologyFile, Path] | None:
    """Return the file that was changed last and its newest backup, or None."""
    newest = max(backups(folder), key=lambda backup: backup[:2], default=None)
    return newest and (newest[2], newest[1])


def in_use(folder: Path, version: tuple[int, ...]) -> TopologyFile:
    """Return the topology file that Slurm reads."""
    shadowed = version >= lint.FLEXIBLE and (folder / YAML).exists()
    return TopologyFile(folder / (YAML if shadowed else CONF))


def to_write(folder: Path, version: tuple[int, ...], form: str | None = None) -> TopologyFile:
    """Return the file to write, if Slurm would read it. A site's own YAML needs `form` "yaml"."""
    current = in_use(folder, version)
    if form == "yaml":
        if version < lint.FLEXIBLE:
            raise FileError(folder / YAML, "Slurm reads this from 25.05 on: use --format conf")
        return TopologyFile(folder / YAML)
    if current.is_yaml and (form or not read_text(current.path).startswith(render.HEADER)):
        raise FileError(
            current.path,
            f"it shadows {CONF}, which Slurm would ignore: move it away, or update it with "
            "'topology apply --format yaml'",
        )
    return current
