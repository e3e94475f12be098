"""Synthetic work in three rounds, whose result is the same whatever befalls it.

Rank 0 saves after each round. Then every rank waits to be restarted, unless FOLDER/calm exists.
"""

import os
import socket
import time
from pathlib import Path

ROUNDS = 3


def await_a_fault(folder, rank, done):
    """Record this rank's node, and wait for ever if `done` rounds leave more to do."""
    Path(folder, f"node-{done}-{rank}").write_text(socket.gethostname())
    while done < ROUNDS and not Path(folder, "calm").exists():
        time.sleep(0.2)


def work(folder, rank, summed):
    """`summed` returns the sum of a number over all ranks."""
    saved = Path(folder, "saved")
    done, value = map(int, saved.read_text().split()) if saved.exists() else (0, 1)
    while done < ROUNDS:
        done, value = done + 1, summed((value + done) * (rank + 2) % 1009)
        if rank == 0:
            Path(folder, "new").write_text(f"{done} {value}")
            os.replace(Path(folder, "new"), saved)
        summed(0)
        await_a_fault(folder, rank, done)
    if rank == 0:
        Path(folder, "result").write_text(str(value))


def work_with_torch(folder):
    import torch

    def summed(number):
        torch.distributed.all_reduce(tensor := torch.tensor(number))
        return int(tensor)

    torch.distributed.init_process_group("gloo")
    work(folder, torch.distributed.get_rank(), summed)
    torch.distributed.destroy_process_group()
