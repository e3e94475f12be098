"""What the programs that start often may not import."""

import subprocess
import sys

import pytest


def loaded_by(module):
    code = f"import sys, slurm_nvl.{module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("hook", ["agent.epilog", "daemon.controller_epilog", "job.task_epilog"])
def test_a_hook_starts_without_the_config_and_the_model(hook):
    assert loaded_by(hook).isdisjoint({"yaml", "dataclasses", "subprocess", "logging"})


@pytest.mark.parametrize(
    "module", ["submit.wrapper", "lab.roots", "agent.fence", "daemon.loop", "cli.health"]
)
def test_no_library_is_loaded_before_it_is_needed(module):
    libraries = {"charset_normalizer", "dateutil", "jinja2", "msgspec", "urllib3", "xxhash"}
    assert loaded_by(module).isdisjoint(libraries)
