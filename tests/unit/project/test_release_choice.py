"""How tests/conftest.py chooses the release of Slurm that each cluster case runs on."""

from collections import Counter
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

RELEASES = ["24.11", "26.05"]
HEAD = f"""
import pytest

@pytest.fixture(params={RELEASES})
def release(request):
    return request.param

@pytest.fixture
def cluster(release):
    pass
"""


def plain(count):
    return "".join(f"def test_number_{n}(cluster): pass\n" for n in range(count))


def with_cases(*faults):
    return f"@pytest.mark.parametrize('fault', {faults})\ndef test_fault(cluster, fault): pass\n"


@pytest.fixture
def chosen(pytester):
    """Gives the names of the cases that would run, out of a file of tests."""
    pytester.makeconftest((Path(__file__).parents[2] / "conftest.py").read_text())
    pytester.makeini("[pytest]\nmarkers = both_releases")

    def collect(tests, *arguments):
        pytester.makepyfile(test_sample=HEAD + tests)
        run = pytester.inline_run("--collect-only", "-qq", "--assert=plain", *arguments)
        return {item.name for item in run.getcall("pytest_collection_finish").session.items}

    return collect


def test_adding_a_test_or_a_case_moves_no_other(chosen):
    faults = ("xid", "crash", "set-down")
    before = chosen(with_cases(*faults) + plain(10))
    assert len(before) == 13
    assert before < chosen("def test_new(cluster): pass\n" + with_cases(*faults) + plain(10))
    assert before < chosen(with_cases("hang", *faults) + plain(10))


def test_deselecting_a_test_moves_no_other(chosen):
    whole = chosen(plain(10))
    rest = {name for name in whole if not name.startswith("test_number_0")}
    assert chosen(plain(10), "-k", "not number_0") == rest
    assert chosen(plain(10), *(f"test_sample.py::test_number_{n}" for n in range(1, 10))) == rest


@pytest.mark.parametrize("tests", [plain(200), with_cases(*range(200))], ids=["tests", "cases"])
def test_each_release_gets_about_half(chosen, tests):
    counts = Counter(release for name in chosen(tests) for release in RELEASES if release in name)
    assert counts.total() == 200
    assert all(80 <= counts[release] <= 120 for release in RELEASES)


def test_both_releases_can_be_asked_for(chosen):
    both = {f"test_number_0[{release}]" for release in RELEASES}
    assert chosen("@pytest.mark.both_releases\n" + plain(1)) == both
    assert chosen(plain(1), "--every-release") == both


@pytest.mark.parametrize("name", [f"test_number_0[{release}]" for release in RELEASES])
def test_a_case_named_with_its_release_runs(chosen, name):
    assert chosen(plain(1), f"test_sample.py::{name}") == {name}


def test_a_virtual_machine_starts_first_and_on_the_oldest_release(chosen, pytester):
    long = "@pytest.mark.virtual_machine\n" + with_cases(*range(10))
    names = chosen(plain(3) + long, "-k", "fault")
    assert names == {f"test_fault[24.11-{n}]" for n in range(10)}
    run = pytester.inline_run("--collect-only", "-qq", "--assert=plain", "--every-release")
    items = run.getcall("pytest_collection_finish").session.items
    assert [item.originalname == "test_fault" for item in items] == [True] * 20 + [False] * 6


def test_a_test_without_a_release_is_untouched(chosen):
    tests = f"@pytest.mark.parametrize('text', {RELEASES})\ndef test_text(text): pass\n"
    names = {"test_bare", "test_text[24.11]", "test_text[26.05]"}
    assert chosen(tests + "def test_bare(): pass\n") == names
