"""The manual's recipes for a kept folder, with real PyTorch on the CPU."""

import shutil

import pytest

from harness import kept_training, pytorch
from harness.kept import wait_for_a_copy
from harness.kept_training import LOCAL_EVERY, MANAGED, NONE, PLAIN, STEPS, Training, restart_in


@pytest.mark.skipif(not shutil.which("micromamba"), reason="PyTorch comes from conda-forge")
def test_each_recipe_loses_a_few_steps_to_a_requeue_and_ends_with_the_same_loss(small_site):
    kept_training.install(small_site)
    pytorch.add_nvrx(small_site)
    loss = Training(small_site, NONE, "-N2").until(STEPS)[-1].loss
    for module in (PLAIN, MANAGED):
        job = Training(small_site, module, "-N2", waits_after=47)
        saved = job.until(47)[44]  # step 45, half way between two shared checkpoints
        wait_for_a_copy(small_site, job.id, since=saved.at)
        small_site.lab.fail(min(small_site.job(job.id).nodes))  # so that the other's rank changes
        steps = job.until(STEPS)
        assert restart_in(steps)[1] <= 2 * LOCAL_EVERY, small_site.output(job.id)
        assert steps[-1].loss == loss
