"""Which cluster tests run on which release, so that a run on two cores keeps to its time.

The cases are dealt out between the releases in turn, so a test with several meets both. One that is
marked `both_releases` runs on each, and with --every-release they all do.
"""

import itertools


def pytest_addoption(parser):
    parser.addoption("--every-release", action="store_true", help="run every case on both releases")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--every-release"):
        return
    tests = {}
    for item in items:
        if release := getattr(item, "callspec", None) and item.callspec.params.get("release"):
            tests.setdefault((item.path, item.originalname), {}).setdefault(release, []).append(
                item
            )
    left_out, turns = [], itertools.count()
    for by_release in tests.values():
        cases = list(zip(*by_release.values(), strict=False))
        if not cases[0][0].get_closest_marker("both_releases"):
            for case in cases:
                kept = case[next(turns) % len(case)]
                left_out += [item for item in case if item is not kept]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
