"""The public API, and its page."""

import inspect
import re
import subprocess
import sys

import pytest

import slurm_nvl
from pages import ROOT
from slurm_nvl import _api

PAGE = (ROOT / "docs/reference/api.md").read_text()
CALLS = re.findall(r"^\| `(\w+)\(([^()]+)\)` \|", PAGE, re.M)


def test_every_public_name_exists_and_is_on_the_page():
    assert sorted(slurm_nvl.__all__) == [name for name in dir(_api) if not name.startswith("_")]
    assert [name for name in slurm_nvl.__all__ if not re.search(rf"\b{name}\b", PAGE)] == []
    with pytest.raises(AttributeError, match="Nonsense"):
        slurm_nvl.Nonsense  # noqa: B018


def test_the_pages_example_runs():
    (example,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)
    subprocess.run([sys.executable, "-c", example], check=True)


def test_importing_the_package_imports_none_of_it():
    script = "import sys, slurm_nvl; print(*(m for m in sys.modules if 'slurm_nvl.' in m))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


@pytest.mark.parametrize(("name", "shown"), CALLS, ids=[name for name, _ in CALLS])
def test_every_call_takes_the_arguments_that_the_page_gives_it(name, shown):
    signature = inspect.signature(getattr(slurm_nvl, name))
    arguments = [argument.partition("=") for argument in shown.split(", ")]
    in_place = [name for name, _, default in arguments if default != "…"]
    assert list(signature.parameters)[: len(in_place)] == in_place
    signature.bind(**{name: None for name, _, _ in arguments})
    signature.bind(*(None for _, optional, _ in arguments if not optional))
