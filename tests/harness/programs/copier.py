"""Two tasks that time the restore of a kept folder, in turns with a bare copy through a socket.

Usage: copier.py FILES BYTES RUNS, under srun on two nodes. The second task prints a line of JSON.
"""

import json
import os
import resource
import shutil
import socket
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from slurm_nvl.job.keep import connections, transfer
from slurm_nvl.job.keep.holder import Holder
from slurm_nvl.job.keep.listing import list_folder
from slurm_nvl.job.keep.store import Store
from slurm_nvl.model.keep_protocol import Message, Peers, Release, Wanted

SECRET, PIECE = os.environ["SLURM_JOB_ID"], 2**18
ADDRESS = Path(f"copier-{SECRET}.json")


def peak_memory() -> int:
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def hold(store: Store, files: int, size: int) -> None:
    piece = os.urandom(size // files // 100)
    for number in range(files):
        with open(f"{store.files}/{number}", "wb") as file:
            file.writelines([piece] * 100)
    store.keep(1, 0, list_folder(store.files, {})[0])

    def answer(request: Message, connection: Connection) -> None:
        if isinstance(request, Wanted):
            return transfer.send(store, request, connection)
        with socket.socket(fileno=os.dup(connection.fileno())) as bare:
            for path in Path(store.files).iterdir():
                with open(path, "rb") as file:
                    bare.sendfile(file)
        return None

    ADDRESS.with_suffix(".new").write_text(json.dumps(connections.serve(SECRET, answer)))
    ADDRESS.with_suffix(".new").rename(ADDRESS)
    while ADDRESS.exists():
        time.sleep(0.5)


def fetch(store: Store, runs: int) -> None:
    while not ADDRESS.exists():
        time.sleep(0.1)
    address, holder = json.loads(ADDRESS.read_text()), Holder(store, "new", SECRET)
    holder.meet(Peers(["new", "old"], [1, 0], {"old": address}))
    times: dict[str, list[float]] = {"bare": [], "ours": []}
    piece = memoryview(bytearray(PIECE))
    for _ in range(runs):
        began = time.perf_counter()
        connection = connections.ask(address, SECRET, Release())
        with connection, open(f"{store.files}/bare", "wb", buffering=0) as file:
            while length := os.readv(connection.fileno(), [piece]):
                file.write(piece[:length])
        times["bare"].append(time.perf_counter() - began)
        store.empty_the_jobs_folder()
        began = time.perf_counter()
        holder.restore(1, ["old"])
        times["ours"].append(time.perf_counter() - began)
        store.empty_the_jobs_folder()
        store.prune(())
    ADDRESS.unlink()
    print(json.dumps(times | {"memory": peak_memory()}))


if __name__ == "__main__":
    files, size, runs = map(int, sys.argv[1:])
    folder = tempfile.mkdtemp(dir="/dev/shm")
    if os.environ["SLURM_PROCID"] == "0":
        hold(Store(folder), files, size)
    else:
        fetch(Store(folder), runs)
    shutil.rmtree(folder)
