"""The copies on one node, and the way from the job's own folder to them and back.

A *blob* is one version of one file, under a name of its own. A *manifest* lists a rank's files in a
generation, each with its blob and its checksum. A blob of this node's own rank is a hard link to
the job's file, so it takes no room until the job deletes that.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import xxhash

from slurm_nvl.job.keep.listing import entry_at
from slurm_nvl.policy.keep.changes import Entry, Listing

FILES = "files"  # the job's own folder, beside the copies

# Smaller files are copied, and not linked, as jobs rewrite such ones as "latest" in place.
_LEAST_LINKED = 2**16
_PIECE = 2**18  # bytes that are read at a time
_READERS = 4


class Item(NamedTuple):
    path: str
    mode: int
    size: int
    modified: int
    target: str
    blob: str  # of a regular file
    checksum: str


Manifest = list[Item]  # each folder before what is in it


class Damaged(OSError):
    """A copy is missing, or is not what its manifest says."""


def manifest_from(text: bytes) -> Manifest:
    try:
        return [Item(*row) for row in json.loads(text)]
    except (ValueError, TypeError):
        raise Damaged("its list of files is damaged") from None


def checksum_of(path: str) -> str:
    """Return a file's checksum, or "" if it is missing."""
    checksum, piece = xxhash.xxh3_128(), memoryview(bytearray(_PIECE))
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb", buffering=0) as file:
            while length := file.readinto(piece):
                checksum.update(piece[:length])
    except OSError:
        return ""
    return checksum.hexdigest()


class Store:
    def __init__(self, folder: str) -> None:
        self.files = os.path.join(folder, FILES)
        self.blobs = os.path.join(folder, "blobs")
        self._manifests = os.path.join(folder, "manifests")
        self._known: dict[tuple[str, Entry], Item] = {}  # the job's files that have a blob
        for inside in (self.files, self.blobs, self._manifests):
            with contextlib.suppress(FileExistsError):
                os.mkdir(inside, 0o700)

    def path_of(self, blob: str) -> str:
        return os.path.join(self.blobs, blob)

    def manifest_text(self, generation: int, rank: int) -> bytes:
        """Return nothing if this node does not have those files."""
        try:
            with open(os.path.join(self._manifests, f"{generation}.{rank}"), "rb") as file:
                return file.read()
        except OSError:
            return b""

    def add_manifest(self, generation: int, rank: int, manifest: Manifest) -> None:
        """Write it, once all of its blobs are here."""
        path = os.path.join(self._manifests, f"{generation}.{rank}")
        with open(f"{path}.draft", "w") as file:
            json.dump(manifest, file)
        os.replace(f"{path}.draft", path)

    def remove_damaged(self, items: Iterable[Item]) -> list[Item]:
        """Check these blobs. Remove and return those that are damaged or missing."""
        checked = [item for item in items if item.blob]
        found = zip(checked, self._checksums(checked), strict=True)
        damaged = [item for item, checksum in found if checksum != item.checksum]
        for item in damaged:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path_of(item.blob))
        return damaged

    def keep(self, generation: int, rank: int, listing: Listing) -> None:
        """Make a generation of the job's files. Raise OSError if one is no longer as listed."""
        known: dict[tuple[str, Entry], Item] = {}
        for index, (path, entry) in enumerate(sorted(listing.items())):
            item = self._known.get((path, entry))
            if not (item and os.path.exists(self.path_of(item.blob))):
                blob = f"{generation}.{rank}.{index}" if stat.S_ISREG(entry.mode) else ""
                item = Item(path, entry.mode, entry.size, entry.modified, entry.target, blob, "")
                if blob:
                    own = os.path.join(self.files, path)
                    _duplicate(own, self.path_of(blob), entry.size)
                    if entry_at(own) != entry:
                        raise Damaged(f"{path} has changed")
            known[path, entry] = item
        new = {key: item for key, item in known.items() if item.blob and not item.checksum}
        for (key, item), checksum in zip(new.items(), self._checksums(new.values()), strict=True):
            if os.lstat(self.path_of(item.blob)).st_mtime_ns != item.modified or not checksum:
                raise Damaged(f"{item.path} has changed")
            known[key] = item._replace(checksum=checksum)
        self.add_manifest(generation, rank, list(known.values()))
        self._known = known

    def empty_the_jobs_folder(self) -> None:
        """The folder itself stays, as a container may have it mounted."""
        self._known = {}
        os.makedirs(self.files, 0o700, exist_ok=True)
        for name in os.listdir(self.files):
            remove_tree(os.path.join(self.files, name))

    def fill_the_jobs_folder(self, manifest: Manifest) -> None:
        for item in manifest:
            path = os.path.join(self.files, item.path)
            if item.blob:
                _duplicate(self.path_of(item.blob), path, item.size)
                os.chmod(path, stat.S_IMODE(item.mode))
                os.utime(path, ns=(item.modified, item.modified))
            elif item.target:
                os.symlink(item.target, path)
            else:
                os.mkdir(path, stat.S_IMODE(item.mode) | stat.S_IRWXU)
            if entry := entry_at(path):
                self._known[item.path, entry] = item

    def prune(self, kept: Collection[tuple[int, int]]) -> None:
        """Remove all copies but those of these generations and ranks."""
        for name in set(os.listdir(self._manifests)) - {f"{g}.{rank}" for g, rank in kept}:
            os.unlink(os.path.join(self._manifests, name))
        texts = filter(None, (self.manifest_text(*each) for each in kept))
        needed = {item.blob for text in texts for item in manifest_from(text)}
        for name in set(os.listdir(self.blobs)) - needed:
            remove_tree(self.path_of(name))

    def manifests(self) -> list[tuple[int, int]]:
        """Return the generation and the rank of each manifest here."""
        names = (name.split(".") for name in os.listdir(self._manifests))
        return [(int(name[0]), int(name[1])) for name in names if len(name) == 2]

    def _checksums(self, items: Iterable[Item]) -> list[str]:
        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(checksum_of, (self.path_of(item.blob) for item in items)))


def _duplicate(source: str, target: str, size: int) -> None:
    if size >= _LEAST_LINKED:
        os.link(source, target, follow_symlinks=False)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def remove_tree(path: str) -> None:
    """Remove a file, a link or a folder, even one that the job has made read-only."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            return os.unlink(path)
        os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            remove_tree(os.path.join(path, name))
        os.rmdir(path)
    return None
