"""Every Xid against the action that NVIDIA's catalogue gives it. The log lines are synthetic."""

import pytest

from drills import health_tables
from slurm_nvl.health.gpus import read_gpus
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.xid import signal_in
from slurm_nvl.model.rules import RULES, Signal, worst_outcome
from slurm_nvl.model.xids import GROUPS

# The column "Resolution Bucket (Immediate Action)", October 2025.
CATALOGUE = {
    "RESET_GPU": "46 62 64 95 109 110 119 120 136 140 143 155 156 158",
    "RESTART_BM": "79",
    "RESTART_VM": "151",
    "RESTART_APP": """8 11 13 25 31 32 39 40 41 60 68 69 70 71 72 75 76 77 80 82 83 84 85 86 88 89
        94 96 97 98 99 100 101 102 103 104 105 126 127 128 129 130 131 132 133 134 135 139""",
    "IGNORE": "14 37 38 43 44 63 66 67 92 93 106 107 108 121 137 141 152 153 157 160 161",
    "CONTACT_SUPPORT": """1 2 3 4 5 6 7 9 10 12 15 16 17 18 19 20 21 22 23 24 26 27 28 29 30 33 34
        35 36 42 47 49 50 51 52 53 55 56 57 58 59 61 65 73 81 87 90 91 111 112 113 114 115 116 117
        118 122 123 124 125 138 142""",
    "CHECK_MECHANICALS": "54",
    "UPDATE_SWFW": "78",
    "CHECK_UVM": "159",
    "WORKFLOW_XID_45": "45",
    "WORKFLOW_XID_48": "48",
    "WORKFLOW_NVLINK_ERR": "74",
    "WORKFLOW_NVLINK5_ERR": "144 145 146 147 148 149 150",
    "XID_154": "154",
    "": "162 163 164 165 166 167 168 169 170 171 172",
}
ACTION_OF = {int(number): action for action, text in CATALOGUE.items() for number in text.split()}
OUTCOME_OF = {
    **dict.fromkeys(("RESET_GPU", "RESTART_BM", "RESTART_VM", "WORKFLOW_XID_48"), "failed"),
    **dict.fromkeys(("RESTART_APP", "IGNORE", "WORKFLOW_XID_45"), "healthy"),
    "CHECK_UVM": "retiring",
}
EXCEPTIONS = {94: "retiring", 162: "healthy", 167: "failed", 169: "failed"}


def line(number, text="pid=7, name=a, x"):
    return f"NVRM: Xid (PCI:0018:01:00): {number}, {text}\n"


def changed_to(code, name):
    return line(154, f"GPU recovery action changed from 0x3 (Drain P2P) to {code:#x} ({name})")


def outcome(*signals):
    return worst_outcome(filter(None, signals), {})[0]


def test_every_xid_has_the_outcome_of_its_action():
    assert sorted(ACTION_OF) == list(range(1, 173))
    expected = {n: OUTCOME_OF.get(action, "suspect") for n, action in ACTION_OF.items()}
    expected |= EXCEPTIONS | {173: "failed", 174: "suspect", 175: "failed", 176: "suspect"}
    assert {number: outcome(signal_in(line(number))) for number in expected} == expected
    assert [number for number in expected if f"xid-{number}" not in RULES] == []
    names = [name for group in GROUPS for name in group.signals]
    assert len(names) == len(set(names))


def test_the_manuals_tables_are_those_of_the_rules():
    page = health_tables.PAGE.read_text()
    assert page == health_tables.brought_up_to_date(page), "run scripts/health-tables"
    assert all(table in page for table in health_tables.tables().values())


@pytest.mark.parametrize("number", range(144, 151))
def test_nonfatal_link_events(number):
    found = signal_in(line(number, "ANY_UNIT Nonfatal XC1 i0 Link 02 (0x00000003 0x0)"))
    assert outcome(found) == ("healthy" if number < 149 else "suspect")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fatal error detected on link 3(0x10000, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", "failed"),
        ("fatal error detected on link 3(0x2, 0x0, 0x1, 0x0, 0x0, 0x0, 0x0)", "failed"),
        ("Fatal error detected on link 4", "failed"),
        ("failed to train link 2 to remote PCI:0000:07:00", "failed"),
        ("fatal error detected on link 3(0x100001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", "suspect"),
        ("fatal error detected on link 3(0x1, 0x0, 0x0, 0x0, 0x100000, 0x0, 0x0)", "healthy"),
    ],
)
def test_xid_74_by_its_registers(text, expected):
    found = signal_in(line(74, f"NVLink: {text}"))
    assert (outcome(found), found.shared) == (expected, expected == "failed")


@pytest.mark.parametrize(
    ("code", "in_log", "in_xml", "expected"),
    [
        (0, "None", "None", "healthy"),
        (1, "GPU Reset Required", "Reset", "failed"),
        (1, "PF FLR", "GPU Reset", "failed"),
        (2, "Node Reboot Required", "Reboot", "failed"),
        (3, "Drain P2P", "Drain P2P", "suspect"),
        (4, "Drain and Reset", "Drain and Reset", "retiring"),
        (4, "a later name", "DRAIN AND RESET", "retiring"),
        (5, "Recover IMEX Domain", "Recover IMEX Domain", "suspect"),
        (6, "Bus Reset", "Bus Reset", "failed"),
        (7, "System Reboot", "System Reboot", "failed"),
        (9, "Unknown", "Something New", "suspect"),
    ],
)
def test_the_log_and_the_xml_agree_on_a_recovery_action(code, in_log, in_xml, expected):
    gpu = f"<gpu><ecc_errors/><gpu_recovery_action>{in_xml}</gpu_recovery_action></gpu>"
    shown = read_gpus(f"<nvidia_smi_log>{gpu}</nvidia_smi_log>", 1).signals
    logged = signal_in(changed_to(code, in_log))
    assert (outcome(logged), outcome(*shown)) == (expected, expected)
    assert logged.shared == any(each.shared for each in shown) == (code == 5)


def test_a_process_cannot_name_itself_into_a_recovery_action():
    forged = changed_to(0, "None").replace("154, ", "154, pid=1, name=to 0x1 (Reset), ")
    assert signal_in(forged).name == "xid-154-none"


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([(3, "Drain P2P"), (0, "None")], "healthy"),
        ([(0, "None"), (5, "Recover IMEX Domain")], "suspect"),
        ([(1, "GPU Reset Required"), (0, "None")], "failed"),
    ],
)
def test_none_takes_back_only_the_actions_that_pass(tmp_path, actions, expected):
    (log := tmp_path / "log").write_text("".join(changed_to(*each) for each in actions))
    assert outcome(*KernelLog(log).read().signals.values()) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("      NVRM: fallen off the bus and is not responding to commands.", "gpu-lost"),
        (
            r"3,9,5,-;NVRM: The NVIDIA GPU 0019:01:00.0\x0aNVRM: (PCI ID: 10de:2941) installed in "
            r"this system has\x0aNVRM: fallen off the bus and is not responding to commands.",
            "gpu-lost",
        ),
        (
            "May 3 01:02:03 n1 kernel: NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.",
            "gpu-lost",
        ),
        ("NVRM: GPU at 0000:1b:00.0 has fallen off the bus.", "gpu-lost"),
        ("NVRM: GPU 0000:1b:00.0: RmInitAdapter failed! (0x62:0x40:2015)", "gpu-not-started"),
        ("NVRM: GPU 0000:1b:00.0: GPU does not have the necessary power cables", "gpu-unpowered"),
        (line(79, "GPU has fallen off the bus."), "xid-79"),
        ("a[42]: segfault at 0 in NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.", None),
        ("NVRM: API mismatch: the client 'fallen off the' (pid 5)", None),
    ],
)
def test_the_drivers_other_messages(text, expected):
    found = signal_in(text)
    assert (found and found.name) == expected


def test_a_retiring_signal_is_suspect_to_whoever_asks_for_a_verdict():
    signal = Signal("xid-31", "Xid 31")
    rules = {"xid-3?": "retiring"}
    assert (signal.outcome(rules), signal.verdict(rules)) == ("retiring", "suspect")
