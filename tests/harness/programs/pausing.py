"""Synthetic data-parallel training on the CPU, which hangs or pauses once, in its first run.

Usage: pausing.py KIND SECONDS. A pause lasts SECONDS, and prints nothing. Only the last rank works
in it, unless it is an evaluation, so the script's own node is still. The job ends soon afterwards.
"""

import os
import signal
import sys
import time
from collections.abc import Callable

import torch

STEP_TIME, AT = 0.5, 14
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NETWORK = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1))
FILE = f"/scratch/pausing-{os.environ['SLURM_JOB_ID']}.pt"


def save() -> None:
    torch.save(NETWORK.state_dict(), FILE)
    time.sleep(0.1)


def load_data() -> None:
    torch.load(FILE)
    time.sleep(0.1)


def compile_a_graph() -> None:
    torch._dynamo.reset()
    torch.compile(NETWORK, backend="aot_eager")(torch.randn(8, 256)).sum().backward()


def evaluate() -> None:
    with torch.no_grad():
        outputs = NETWORK[0](torch.randn(256, 256))
    torch.distributed.all_reduce(outputs)
    time.sleep(0.1)


PAUSES: dict[str, Callable[[], None]] = {
    "save": save,
    "load": load_data,
    "compile": compile_a_graph,
}


def misbehave(kind: str, seconds: float) -> None:
    is_last, deadline = RANK == RANKS - 1, time.monotonic() + seconds
    if kind == "evaluate":
        for _ in range(round(seconds / 0.1)):
            evaluate()
    elif kind == "deadlock":
        torch.distributed.recv(torch.zeros(1), (RANK + 1) % RANKS)
    elif is_last and kind == "freeze":
        signal.raise_signal(signal.SIGSTOP)
    elif is_last and kind == "spin":
        while True:
            second = int(time.time())
            print(f"{time.ctime()} rank {RANK} has no answer from its peer", flush=True)
            while int(time.time()) == second:
                pass
    elif is_last:
        while time.monotonic() < deadline:
            PAUSES[kind]()


def main(kind: str, seconds: float) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    save()
    for step in range(1, 1 if "SLURM_RESTART_COUNT" in os.environ else AT + 3):
        loss = NETWORK(torch.randn(8, 256)).square().mean()
        loss.backward()
        torch.distributed.all_reduce(loss.detach())
        if RANK == 0:
            print(f"step {step} at {time.time():.2f} loss {loss:.4f}", flush=True)
        if step == AT:
            misbehave(kind, seconds)
        time.sleep(STEP_TIME)
    os.unlink(FILE)
    torch.distributed.barrier()
    os._exit(0)  # on a busy machine PyTorch's own exit outlasts the scaled-down limit for a hang


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
