"""Which cluster tests run on which release, so that a run on two cores keeps to its time.

A test runs on both. One with several cases deals them out between the releases, and one that is
marked `either_release`, since it tests our own logic more than Slurm's, takes one of them.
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
        if len(cases) > 1 or cases[0][0].get_closest_marker("either_release"):
            for case in cases:
                kept = case[next(turns) % len(case)]
                left_out += [item for item in case if item is not kept]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
