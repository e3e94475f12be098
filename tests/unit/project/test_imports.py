"""What the programs that start often may not import."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "module", ["submit.wrapper", "lab.roots", "daemon.hook", "daemon.loop", "cli.health"]
)
def test_no_library_is_loaded_before_it_is_needed(module):
    code = f"import sys, slurm_nvl.{module}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint({"charset_normalizer", "dateutil", "jinja2", "msgspec", "urllib3"})
