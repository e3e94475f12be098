"""Every test here gets a real cluster, once for each Slurm release.

One that breaks a node or changes a setting has its own. Those that only run jobs share one.

Most of a test's cost is its nodes, so racks have 10 of them: a slice of 8, and 2 spares. They have
all 18 for a test that is marked `full_racks`, and under --every-release, --slurm-from or --commit.
"""

import contextlib

import pytest

import harness.cluster
from harness.cluster import IMPATIENT_TIMEOUT, cluster as lab_of, wait
from harness.cpu_share import own_share
from harness.releases import FIRST_RELEASE, LAST_RELEASE, cluster_of, unpack
from slurm_nvl.lab.layout import Spec

harness.cluster.POLL = 0.15  # nothing is timed here, and looking costs as much as the work
SMALL_RACK = 10  # whose slice is a power of two, as the segment rule prefers those


def pytest_generate_tests(metafunc):
    by_the_test = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "release" in metafunc.fixturenames and "release" not in by_the_test:
        metafunc.parametrize("release", metafunc.config.releases, indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _own_share_of_the_cpu():
    with own_share():
        yield


@pytest.fixture
def release(request):
    return request.param


@pytest.fixture
def boot(request, release, tmp_path):
    """With --commit the lab runs an earlier package, to show that a new test fails there."""
    commit = request.config.getoption("--commit")
    is_full = commit or request.config.is_thorough or request.node.get_closest_marker("full_racks")

    def booted(racks, **kind):
        kind.setdefault("rack_size", Spec.rack_size if is_full else SMALL_RACK)
        spec = Spec(racks, release, poll_interval=1, **kind)
        with cluster_of(unpack(commit, tmp_path), spec) if commit else lab_of(spec) as lab:
            # The earlier releases hold all spares, and have no setting for that.
            has_the_setting = commit not in (FIRST_RELEASE, LAST_RELEASE)
            if has_the_setting and request.node.get_closest_marker("all_spares"):
                lab.hold_all_spares()
            yield lab
            print(lab.logs())  # pytest shows this if the test has failed

    return booted


@pytest.fixture
def cluster(boot):
    yield from boot(3)


@pytest.fixture(scope="module")
def labs_of_the_file():
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def shared(labs_of_the_file, boot, release):
    """Like `cluster`, and it goes on to the file's next test once its queue is empty again."""
    labs, stack = labs_of_the_file
    lab = labs.pop(release, None) or stack.enter_context(contextlib.contextmanager(boot)(3))
    yield lab
    print(lab.logs())
    lab.run("scancel", "--me")
    wait("an empty queue", lambda: not lab.run("squeue", "-h") and not lab.spares())
    lab.run("find", "-mindepth", "1", "-delete")  # in the user's home
    labs[release] = lab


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
