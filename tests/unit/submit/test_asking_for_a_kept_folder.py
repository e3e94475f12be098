"""--nvl-keep in the plugin."""

import pytest

from lua_controller import Controller
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.watch import checked


@pytest.mark.parametrize(
    ("words", "keeps"),
    [
        ("--nvl-keep=/dev/shm", True),
        ("--nvl-keep /dev/shm # in memory", True),
        ("--nvl-keep='/a folder/--nvl-off' --nvl-stall=10m", True),
        ("--nvl-keep=none", False),
        ("--nvl-stall=10m", False),
    ],
)
def test_only_a_job_that_asks_is_marked_and_started_by_the_runner(words, keeps):
    script = f"#!/bin/sh\n#NVL {words}\n"
    status, job = Controller().submit(script=script, min_nodes=32, max_nodes=32)
    assert (status, Marks.parse(job.admin_comment)) == (0, Marks(16, keep=keeps))
    assert job.script.endswith(script) and (job.script != script) == keeps


def test_a_relative_folder_is_refused_by_the_plugin_and_the_wrapper():
    controller = Controller()
    status, _ = controller.submit(script="#!/bin/sh\n#NVL --nvl-keep=saves\n")
    assert status == -1 and "give a whole path" in controller.take("said")[0]
    with pytest.raises(UsageError, match="not a whole path"):
        checked("keep", "saves", "--nvl-keep")
