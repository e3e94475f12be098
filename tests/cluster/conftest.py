"""Every test here gets a real cluster of its own, once for each Slurm release."""

import pytest

from drills.cluster import cluster as boot
from slurm_nvl.lab.layout import Spec
from slurm_nvl.lab.roots import SUITES


@pytest.fixture(params=list(SUITES))
def release(request):
    return request.param


@pytest.fixture
def cluster(release):
    with boot(Spec(3, release)) as booted:
        yield booted
        print(booted.logs())  # pytest shows this if the test has failed
