"""A small, synthetic DDP training run on the CPU. Its final loss is the same whatever befalls it.

Usage: train.py FOLDER. Rank 0 keeps its checkpoint there, and logs each step to FOLDER/steps.
If FOLDER/deadlock exists, each rank of the first run comes to wait for the next rank.
COLLECTIVE_TIMEOUT is the seconds after which a rank that waits for the others fails.
"""

import os
import sys
import time
import traceback
from datetime import timedelta

BEGAN = time.time()

import torch  # noqa: E402

STEPS, CHECKPOINT_EVERY, STEP_TIME = 80, 20, 0.05


def main(folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo")
    rank, saved = torch.distributed.get_rank(), f"{folder}/checkpoint.pt"
    with open(f"{folder}/worker-{os.environ['SLURMD_NODENAME']}", "w") as file:
        print(os.getpid(), file=file)
    layers = torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
    network = torch.nn.Sequential(*layers)
    optimizer, done = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9), 0
    # The short time-out begins only once every rank is through its imports.
    torch.distributed.barrier()
    timeout = timedelta(seconds=float(os.environ.get("COLLECTIVE_TIMEOUT", 1800)))
    group = torch.distributed.new_group(timeout=timeout)
    model = torch.nn.parallel.DistributedDataParallel(network, process_group=group)
    if os.path.exists(saved):
        done, weights, momentum = torch.load(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    for step in range(done + 1, STEPS + 1):
        batch = torch.randn(16, 32, generator=torch.Generator().manual_seed(step * 1000 + rank))
        loss = (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print("step", step, flush=True)
            with open(f"{folder}/steps", "a") as log:
                print(BEGAN, time.time(), step, loss.item(), file=log)
            if step % CHECKPOINT_EVERY == 0:
                torch.save((step, model.state_dict(), optimizer.state_dict()), f"{saved}.new")
                os.replace(f"{saved}.new", saved)
        # It goes no further until it has been restarted or told to, so no fault comes too late.
        while step == STEPS - 10 and not (done or os.path.exists(f"{folder}/no-fault")):
            if os.path.exists(f"{folder}/deadlock"):
                torch.distributed.recv(torch.zeros(1), (rank + 1) % int(os.environ["WORLD_SIZE"]))
            torch.distributed.barrier(group)
            if rank == 0:
                print("step", step, "again", flush=True)
            time.sleep(STEP_TIME)
        time.sleep(STEP_TIME)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except RuntimeError:
        traceback.print_exc()
        os._exit(1)  # an orderly exit could wait for the rank that is gone
