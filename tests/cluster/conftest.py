"""Every test here gets a real cluster of its own, once for each Slurm release."""

import pytest

import harness.cluster
from harness.cluster import cluster as boot
from slurm_nvl.lab.layout import Spec
from slurm_nvl.lab.roots import SUITES

harness.cluster.POLL = 0.15  # nothing is timed here, and looking costs as much as the work


@pytest.fixture(params=list(SUITES))
def release(request):
    return request.param


def _booted(racks, release, **kind):
    with boot(Spec(racks, release, poll_interval=1, **kind)) as booted:
        yield booted
        print(booted.logs())  # pytest shows this if the test has failed


@pytest.fixture
def cluster(release):
    yield from _booted(3, release)


@pytest.fixture
def small(release):
    yield from _booted(1, release)


@pytest.fixture
def stock(release):
    yield from _booted(1, release, stock=True)


@pytest.fixture
def accounted(release):
    yield from _booted(1, release, accounting=True)
