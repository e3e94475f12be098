import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_site(monkeypatch, tmp_path_factory):
    """The machine's own config and the caller's hints stay out of the tests."""
    empty = tmp_path_factory.getbasetemp() / "empty.yaml"
    empty.touch()
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(empty))
    for name in list(os.environ):
        if name.startswith(("NVL_", "SBATCH_")):
            monkeypatch.delenv(name)
