"""The log lines here are synthetic, in the driver's format."""

import pytest

from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.xid import fault_in
from slurm_nvl.slurm.stepd import child_ranges

LINK = "NETIR_LINK_DOWN  {}   XC0 i0 Link {} ({:#010x} 0x00000000)"
RECOVERY = "GPU recovery action changed from {} to {}"


@pytest.mark.parametrize(
    ("number", "text", "fatal"),
    [
        *((number, "pid=1, name=a, x", True) for number in (48, 64, 79, 95, 119, 120, 140, 143)),
        *((number, "pid=1, name=Fatal, x", False) for number in (13, 31, 43, 45, 137, 790)),
        (149, LINK.format("Fatal", "07", 0x0210E5C6), True),
        (144, "pid=9, name=Nonfatal, " + LINK.format("Fatal", "-1", 0), True),
        (149, LINK.format("Fatal", "07", 38 << 20), False),
        (149, LINK.format("Fatal", "07", 40 << 20 | 1 << 26), False),
        (145, "pid=9, name=a Fatal b, " + LINK.format("Nonfatal", "00", 0), False),
        (154, RECOVERY.format("0x0 (None)", "0x1 (GPU Reset Required)"), True),
        (154, RECOVERY.format("0x0 (None)", "0x2 (Node Reboot Required)"), True),
        (154, RECOVERY.format("0x1 (GPU Reset Required)", "0x0 (None)"), False),
    ],
)
def test_which_events_blame_the_node(number, text, fatal):
    line = f"3,812,55,-;NVRM: Xid (PCI:0018:01:00): {number}, {text}"
    assert fault_in(line) == (f"Xid {number}" if fatal else None)


def test_log_is_followed_from_its_end_through_truncation_and_rotation(tmp_path):
    path = tmp_path / "kern.log"
    path.write_text("before the repair\n")
    log = KernelLog(path)

    def after(text, mode="ab"):
        with open(path, mode) as file:
            file.write(text)
        return log.new_lines() + log.new_lines()

    assert after(b"one\r\nt") == ["one"]
    assert after(b"wo \xff\n") == ["two \ufffd"]
    assert after(b"three\n", "wb") == ["three"]
    path.rename(tmp_path / "kern.log.1")
    assert after(b"four\n") == ["four"]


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
