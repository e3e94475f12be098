"""Which cluster tests run on which release, so that a run on two cores keeps to its time.

Each case that has a `release` parameter runs on one release, chosen by a hash of the case's own
name. Adding or removing other tests therefore never changes it. A case that is marked
`both_releases` runs on each, and with --every-release they all do.
"""

import zlib


def pytest_addoption(parser):
    parser.addoption("--every-release", action="store_true", help="run every case on both releases")
    parser.addoption("--commit", help="run this commit's package in the labs of the fixtures")


def _release_of(item):
    return item.callspec.params.get("release") if hasattr(item, "callspec") else None


def _name_without_release(item):
    """Such as "tests/cluster/test_a.py::test_b[crash]" for "...::test_b[24.11-crash]"."""
    test, _, parameters = item.nodeid.removesuffix("]").partition("[")
    others = f"-{parameters}-".replace(f"-{_release_of(item)}-", "-", 1)[1:-1]
    return f"{test}[{others}]"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--every-release"):
        return
    cases = {}
    for item in items:
        if _release_of(item) and not item.get_closest_marker("both_releases"):
            cases.setdefault(_name_without_release(item), []).append(item)
    left_out = []
    for name, runs in cases.items():
        # A case that was named with its release on the command line has only that run to choose.
        kept = sorted(runs, key=_release_of)[zlib.crc32(name.encode()) % len(runs)]
        left_out += [item for item in runs if item is not kept]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
