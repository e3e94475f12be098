"""Which cluster tests run on which release, so that a run on two cores keeps to its time.

Each case that has a `release` parameter runs on one release, chosen by a hash of the case's own
name. Adding or removing other tests therefore never changes it. A case that is marked
`both_releases` runs on each, and with --every-release they all do. A case that is marked
`thorough` is a long variation of another, and runs only with --every-release or --slurm-from.

A case that is marked `virtual_machine` is long, so it starts first. Its one release is the oldest,
whose image scripts/test builds beforehand.

With --slurm-from each case runs once, on that build, and `release` is the build's.
"""

import os
import re
import subprocess
import zlib
from dataclasses import replace

import pytest

from slurm_nvl.lab.lab import Lab
from slurm_nvl.lab.roots import SUITES


def pytest_addoption(parser):
    parser.addoption("--every-release", action="store_true", help="run every case on both releases")
    parser.addoption("--commit", help="run this commit's package in the labs of the fixtures")
    parser.addoption(
        "--slurm-from", type=os.path.abspath, metavar="DIR", help="run this build of Slurm in labs"
    )


def pytest_configure(config):
    """Sets `config.releases`, the releases of Slurm that this run has, and `config.is_thorough`."""
    config.addinivalue_line("markers", "debian_slurm: is skipped under --slurm-from")
    config.addinivalue_line("markers", "virtual_machine: starts first, and is skipped likewise")
    config.addinivalue_line("markers", "thorough: runs only with --every-release or --slurm-from")
    prefix = config.getoption("--slurm-from")
    config.releases = [_release_in(prefix)] if prefix else list(SUITES)
    config.is_thorough = bool(prefix) or config.getoption("--every-release")


def _release_in(prefix):
    try:
        version = subprocess.check_output([f"{prefix}/sbin/slurmctld", "-V"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise pytest.UsageError(f"--slurm-from needs the prefix of a Slurm: {error}") from None
    return re.search(r"\d+\.\d+", version)[0]


@pytest.fixture(autouse=True)
def _labs_run_the_given_build(request):
    prefix = request.config.getoption("--slurm-from")
    if prefix and any(map(request.node.get_closest_marker, ("debian_slurm", "virtual_machine"))):
        pytest.skip("its lab cannot run another build of Slurm")
    up = Lab.up

    def up_on_the_build(lab, spec, *arguments, **options):
        spec = replace(spec, release=request.config.releases[0], slurm_from=prefix)
        return up(lab, spec, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        if prefix:
            patch.setattr(Lab, "up", up_on_the_build)
        yield


def _release_of(item):
    return item.callspec.params.get("release") if hasattr(item, "callspec") else None


def _name_without_release(item):
    """Such as "tests/cluster/test_a.py::test_b[crash]" for "...::test_b[24.11-crash]"."""
    test, _, parameters = item.nodeid.removesuffix("]").partition("[")
    others = f"-{parameters}-".replace(f"-{_release_of(item)}-", "-", 1)[1:-1]
    return f"{test}[{others}]"


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("virtual_machine"))
    if config.is_thorough:
        return
    cases = {}
    for item in items:
        if _release_of(item) and not item.get_closest_marker("both_releases"):
            cases.setdefault(_name_without_release(item), []).append(item)
    left_out = {item for item in items if item.get_closest_marker("thorough")}
    for name, runs in cases.items():
        # A case that was named with its release on the command line has only that run to choose.
        index = 0 if runs[0].get_closest_marker("virtual_machine") else zlib.crc32(name.encode())
        kept = sorted(runs, key=_release_of)[index % len(runs)]
        left_out |= {item for item in runs if item is not kept}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
