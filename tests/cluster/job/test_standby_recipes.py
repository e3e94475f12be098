"""The manual's recipes for training under standbys, with real PyTorch on the CPU."""

import shutil

import pytest

from harness import pytorch
from harness.cluster import wait
from harness.service import recipe


@pytest.mark.skipif(not shutil.which("micromamba"), reason="PyTorch comes from conda-forge")
@pytest.mark.thorough
def test_each_recipe_trains_on_through_a_swap_to_the_same_loss(small):
    pytorch.install(small)
    torchrun, plain = recipe("torchrun"), recipe("WORLD_SIZE", "standbys")
    losses = []
    for name, script, options, rank in [
        ("calm", plain, ["--ntasks-per-node=1"], None),
        ("plain", plain, ["--ntasks-per-node=1"], 1),
        ("torchrun", torchrun, ["--gpus-per-node=1"], 0),
    ]:
        small.run("sh", "-c", "mkdir $0; [ $0 != calm ] || touch calm/no-fault", name)
        job = small.submit("-N2", "-J", name, *options, script=script, using="nvl-sbatch")
        if rank is not None:
            wait("a checkpoint", lambda n=name: len(pytorch.logged_steps(small, n)) > 25, 180)
            small.lab.fail(sorted(small.job(job).nodes)[rank])
        wait("its end", lambda job=job: small.job(job).state in ("COMPLETED", "FAILED"), 180)
        view, steps = small.job(job), pytorch.logged_steps(small, name)
        assert (view.state, view.restarts) == ("COMPLETED", 0), small.output(job)
        assert len({step.process_began for step in steps}) == (1 if rank is None else 2)
        losses.append((steps[-1].number, steps[-1].loss))
    assert losses == [(80, losses[0][1])] * 3
