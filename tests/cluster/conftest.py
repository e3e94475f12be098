"""Every test here gets a real cluster of its own, once for each Slurm release."""

import pytest

import harness.cluster
from harness.cluster import IMPATIENT_TIMEOUT, cluster as lab_of
from harness.releases import cluster_of, unpack
from slurm_nvl.lab.layout import Spec

harness.cluster.POLL = 0.15  # nothing is timed here, and looking costs as much as the work


def pytest_generate_tests(metafunc):
    by_the_test = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "release" in metafunc.fixturenames and "release" not in by_the_test:
        metafunc.parametrize("release", metafunc.config.releases, indirect=True)


@pytest.fixture
def release(request):
    return request.param


@pytest.fixture
def boot(request, release, tmp_path):
    """With --commit the lab runs an earlier package, to show that a new test fails there."""
    commit = request.config.getoption("--commit")

    def booted(racks, **kind):
        spec = Spec(racks, release, poll_interval=1, **kind)
        with cluster_of(unpack(commit, tmp_path), spec) if commit else lab_of(spec) as lab:
            yield lab
            print(lab.logs())  # pytest shows this if the test has failed

    return booted


@pytest.fixture
def cluster(boot):
    yield from boot(3)


@pytest.fixture
def small(boot):
    yield from boot(1)


@pytest.fixture
def stock(boot):
    yield from boot(1, stock=True)


@pytest.fixture
def accounted(boot):
    yield from boot(1, accounting=True)


@pytest.fixture
def site(boot):
    yield from boot(3, site="production")


@pytest.fixture
def small_site(boot):
    yield from boot(1, site="production")


@pytest.fixture
def impatient_site(boot):
    """For tests in which Slurm is to lose a node, which takes it 300 s by default."""
    yield from boot(3, site="production", slurmd_timeout=IMPATIENT_TIMEOUT)
