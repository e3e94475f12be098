"""Copying a rank's files from node to node. tar does it, straight through the connection.

The node that needs files asks for them, so nothing is ever written at another's wish.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection

from slurm_nvl.job.keep.connections import receive
from slurm_nvl.job.keep.store import Damaged, Manifest, Store, manifest_from
from slurm_nvl.model.keep_protocol import Wanted

_TAR = ("tar", "--blocking-factor=512", "--file=-")
_running: set[subprocess.Popen[bytes]] = set()


def send(store: Store, wanted: Wanted, connection: Connection) -> None:
    """Send the manifest, and then the blobs that the other node lacks."""
    connection.send_bytes(store.manifest_text(*wanted))
    if names := receive(connection):
        options = ("--create", "--hard-dereference", "--files-from=-")
        _run_tar(store, options, subprocess.PIPE, connection.fileno(), names)


def fetch(
    store: Store,
    wanted: Wanted,
    connect: Callable[[Wanted], Connection],
    make_room: Callable[[int], None],
) -> Manifest:
    """Add those files to the store. `make_room` is told how many bytes are to come."""
    with connect(wanted) as connection:
        if not (text := receive(connection)):
            raise Damaged("it has no copy")
        manifest = manifest_from(text)
        connection.send_bytes(b"")
    if lacking := store.remove_damaged(manifest):
        make_room(sum(item.size for item in lacking))
        with connect(wanted) as connection:  # anew, as checking and making room can take long
            receive(connection)
            connection.send_bytes("\n".join(item.blob for item in lacking).encode())
            options = ("--extract", "--read-full-records", "--touch")
            _run_tar(store, options, connection.fileno(), subprocess.DEVNULL)
        if store.remove_damaged(lacking):
            raise Damaged("its copy is damaged, or did not arrive whole")
    store.add_manifest(*wanted, manifest)
    return manifest


def stop_all() -> None:
    for tar in list(_running):
        tar.kill()


def _run_tar(
    store: Store, options: tuple[str, ...], source: int, output: int, names: bytes | None = None
) -> None:
    """Its status is not looked at, as the checksums decide."""
    with subprocess.Popen(
        [*_TAR, *options],
        cwd=store.blobs,
        env={"PATH": os.defpath},  # without the job's TAR_OPTIONS
        stdin=source,
        stdout=output,
        stderr=subprocess.DEVNULL,
    ) as tar:
        _running.add(tar)
        tar.communicate(names)
        _running.discard(tar)
