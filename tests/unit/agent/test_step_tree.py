"""The tree up which a step's daemons report."""

import pytest

from slurm_nvl.slurm.stepd import child_ranges


def test_step_tree_of_32_nodes():
    assert [rank for rank in range(32) if child_ranges(rank, 32)] == [0, 1, 9, 17, 25]
    assert child_ranges(0, 32) == [range(1, 9), range(9, 17), range(17, 25), range(25, 32)]
    assert child_ranges(25, 32) == [range(rank, rank + 1) for rank in range(26, 32)]
    assert child_ranges(0, 6) == []


@pytest.mark.parametrize("count", [7, 8, 9, 57, 58, 400, 401, 2048])
def test_step_tree_gives_every_rank_one_parent(count):
    def below(rank):
        found = []
        for child in child_ranges(rank, count):
            assert below(child[0]) == list(child[1:])
            found += child
        return found

    assert below(0) == list(range(1, count))
