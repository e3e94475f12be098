"""Synthetic data-parallel training that saves locally often, and to shared storage seldom.

Usage: train_kept.py FOLDER RECIPE TIMEOUT LAST. RECIPE is a module from docs/users/kept-folders.md,
or "none". TIMEOUT is the collectives', in seconds. The first run waits for ever after step LAST.
Each rank's state has its place in its own data, so another rank's file would change the loss.
"""

import importlib
import os
import sys
import time
import traceback
from datetime import timedelta

BEGAN = time.time()

import torch  # noqa: E402

STEPS, LOCAL_EVERY, SHARED_EVERY, STEP_TIME = 75, 5, 30, 0.2


def main(folder: str, recipe: str, timeout: str, last: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo")
    local = None if recipe == "none" else importlib.import_module(recipe)
    rank = torch.distributed.get_rank()
    layers = torch.nn.Linear(32, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1)
    network, data = torch.nn.Sequential(*layers), torch.Generator().manual_seed(rank)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9)
    done, state = local.load() if local else (0, None)
    marks = [name for name in os.listdir(folder) if name.startswith("whole-")]
    if (shared := max((int(name[6:]) for name in marks), default=0)) > done:
        done, state = shared, torch.load(f"{folder}/{shared}-{rank}.pt")
    if state:
        network.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])
        data.set_state(state[2])
    torch.distributed.barrier()  # the short time-out begins once all are through their imports
    group = torch.distributed.new_group(timeout=timedelta(seconds=int(timeout)))
    for step in range(done + 1, STEPS + 1):
        batch = torch.randn(16, 32, generator=data)
        loss = (network(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for weights in network.parameters():
            torch.distributed.all_reduce(weights.grad, group=group)
        optimizer.step()
        if rank == 0:
            print("step", step, flush=True)
            with open(f"{folder}/steps", "a") as log:
                print(BEGAN, time.time(), step, loss.item(), file=log)
        state = network.state_dict(), optimizer.state_dict(), data.get_state()
        if local and step % LOCAL_EVERY == 0:
            local.save(step, state)
        if step % SHARED_EVERY == 0:
            torch.save(state, f"{folder}/{step}-{rank}.pt")
            torch.distributed.barrier(group)
            open(f"{folder}/whole-{step}", "w").close()
        time.sleep(STEP_TIME)
        while step == int(last) and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except RuntimeError:
        traceback.print_exc()
        os._exit(1)  # an orderly exit could wait for the rank that is gone
