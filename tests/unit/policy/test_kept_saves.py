"""Which states of a job's folders are kept, who holds their copies, and when they are dropped."""

import random
import stat
from collections import Counter

import pytest
from hypothesis import given, settings, strategies as st

from slurm_nvl.model.keep_record import Generation, KeepRecord, SaveHistory
from slurm_nvl.policy.keep.changes import Changes, Entry, is_temporary
from slurm_nvl.policy.keep.partners import partners_of
from slurm_nvl.policy.keep.restores import obstacle
from slurm_nvl.policy.keep.saves import Save, judge, learn

TICK, INTERVAL = 0.25, 60


def kept_states(folders_at, ranks, until):
    """Follow the folders as the keepers do, and yield each time and state that would be kept."""
    changes, history = [Changes({}, 0) for _ in range(ranks)], SaveHistory()
    for now in (tick * TICK for tick in range(1, int(until / TICK))):
        folders = folders_at(now)
        for each, folder in zip(changes, folders, strict=True):
            each.see(folder, {}, now)
        if all(each.is_still(now) for each in changes):
            reports = [each.report("", 0) for each in changes]
            if (save := judge(reports, history, now)) in (Save.WHOLE, Save.MISSED):
                history = learn(reports, history, save)
                for each in changes:
                    each.count_from(each.finished)
            if save is Save.WHOLE:
                yield now, folders


class Saver:
    """Each rank adds its files one by one, and then deletes those of its previous save."""

    def __init__(self, starts, files, gap=0.5):
        self.files, self._lives = files, [{} for _ in files]
        for rank, count in enumerate(files):
            own = starts[rank]
            for save, start in enumerate(own):
                gone = own[save + 1] + count * gap if save + 1 < len(own) else 1e9
                for part in range(count):
                    entry = Entry(stat.S_IFREG, part, 1, save)  # as ext4 uses an inode again
                    self._lives[rank][f"{save}/part-{part}.pt"] = entry, start + part * gap, gone

    def __call__(self, now):
        return [
            {path: entry for path, (entry, come, gone) in lives.items() if come <= now < gone}
            for lives in self._lives
        ]

    def whole_in(self, folders):
        counts = [Counter(int(path.split("/")[0]) for path in folder) for folder in folders]
        pairs = zip(counts, self.files, strict=True)
        return set.intersection(*({s for s, n in own.items() if n == need} for own, need in pairs))


@pytest.mark.parametrize("seed", range(30))
def test_what_is_kept_has_a_save_of_every_rank_though_ranks_lag_and_one_hangs(seed):
    chance = random.Random(seed)
    files = [chance.randint(1, 3) for _ in range(chance.randint(2, 4))]
    saves, hung = chance.randint(3, 6), chance.randrange(len(files))
    lags = [0] + [chance.choice([0, 1, 10, 30]) for _ in range(saves - 1)]
    starts = [
        [INTERVAL * (save + 1) + chance.uniform(0, lag) for save, lag in enumerate(lags)]
        for _ in files
    ]
    starts[hung].pop()
    job = Saver(starts, files)
    kept = [job.whole_in(f) for _, f in kept_states(job, len(files), INTERVAL * (saves + 2))]
    assert kept == [{save} for save in range(saves - 1)]


def test_a_save_is_kept_within_five_seconds():
    times = [at for at, _ in kept_states(Saver([[600, 1200]] * 2, [1, 1], 0), 2, 1300)]
    assert times == [605, 1205]


@pytest.mark.parametrize(("second_rank", "kept"), [([60, 120, 122], 2), ([60, 120], 0)])
def test_a_save_right_after_another_is_kept_if_every_rank_has_made_both(second_rank, kept):
    job = Saver([[60, 120, 122], second_rank], [1, 1])
    assert job.whole_in(list(kept_states(job, 2, 200))[-1][1]) == {kept}


@pytest.mark.parametrize(
    ("names", "steps", "second_rank_ends_at", "kept"),
    [
        (["step-{step}.pt"], (110, 110), 1, True),
        (["step-{step}.pt"], (110, 111), 1, True),
        (["{step}/rank-{rank}.pt"], (110, 111), 1, True),
        (["{step}/rank-{rank}.pt"], (110, 111), 0, False),
        # These names cannot tell a save that was not seen from one that was not made.
        (["rank-{rank}.pt"], (110, 111), 0, False),
        (["step-{step}.pt", "last.pt"], (110, 110), 0, False),
    ],
)
def test_a_save_is_known_by_its_names_if_only_one_node_has_seen_the_one_just_before(
    names, steps, second_rank_ends_at, kept
):
    def folder(rank, step, version):
        entry = Entry(stat.S_IFREG, version, 1, version)
        return {name.format(step=step, rank=rank): entry for name in names}

    reports = []
    for rank, seen in ((111, (0, 1)), (7, (second_rank_ends_at,))):
        changes = Changes(folder(rank, 100, 9), 0)
        for save in seen:
            changes.see(folder(rank, steps[save], save), {}, 60)
        reports.append(changes.report("", 0))
    assert (judge(reports, SaveHistory(), 61) is Save.WHOLE) == kept


def test_no_state_is_kept_in_which_a_rank_has_hung_after_a_save_that_no_other_node_saw():
    job = Saver([[60, 120, 180.05, 180.1], [60, 120, 180.05]], [1, 1], gap=0)
    assert [job.whole_in(folders) for _, folders in kept_states(job, 2, 240)] == [{0}, {1}]


def test_names_that_differ_from_rank_to_rank_cost_a_job_two_saves_and_only_once():
    def folders(now):
        save = int(now // INTERVAL)
        entry = Entry(stat.S_IFREG, 1, 1, save)
        return [{f"at-{10 * save + rank}.pt": entry} if save else {} for rank in range(2)]

    assert [at // INTERVAL for at, _ in kept_states(folders, 2, 8 * INTERVAL)] == [1, 4, 5, 6, 7]


def test_a_job_in_which_only_one_rank_saves_is_kept_too():
    job = Saver([[60, 120, 180], []], [1, 1])
    assert len(list(kept_states(job, 2, 200))) == 3


def test_a_log_that_stays_open_holds_no_save_up_for_ever():
    changes = Changes({}, 0)
    for now in range(1, 200):
        changes.see({}, {"train.log": Entry(stat.S_IFREG, 1, now)}, now)
        assert changes.is_still(now) == (now > 120)


@pytest.mark.parametrize(
    ("name", "temporary"),
    [
        ("step-9.pt.tmp", True),
        ("9.orbax-checkpoint-tmp-17", True),
        ("tmpab3_9xyz", True),
        ("iter_0000009_3_local.dirty.pt", True),
        ("iter_0000009_3_local.pt", False),
        ("model.part-1.pt", False),
        ("temperature.json", False),
    ],
)
def test_temporary_names(name, temporary):
    assert is_temporary(name) == temporary


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=40))
def test_a_copy_is_on_another_node_and_in_another_rack_where_those_have_room(racks):
    partners, largest = partners_of(racks), max(Counter(racks).values())
    assert all(partner != rank for rank, partner in enumerate(partners))
    at_home = sum(racks[partner] == rack for rack, partner in zip(racks, partners, strict=True))
    assert at_home == max(0, largest - 2 * (len(racks) - largest))
    assert max(Counter(partners).values()) <= (1 if 2 * largest <= len(racks) else 2)


@pytest.mark.parametrize(
    ("restores", "lost_a_node", "ranks", "said"),
    [
        (0, False, 2, ""),
        (1, False, 2, "saved nothing new"),
        (2, True, 2, ""),
        (3, True, 2, "saved nothing new"),
        (0, False, 3, "now has 3 nodes"),
    ],
)
def test_files_that_bring_no_progress_are_left_behind(restores, lost_a_node, ranks, said):
    record = KeepRecord(generations=[Generation(1, 0, 0, [["a"], ["b"]], restores=restores)])
    found = obstacle(record, ranks, lambda: lost_a_node)
    assert said in found and bool(found) == bool(said)
