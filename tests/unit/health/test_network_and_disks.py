"""Ports, drives, file systems and saved output. All text is synthetic, in its source's format."""

import json
import re
import subprocess
import sys

import pytest

from slurm_nvl.health import kernel_messages, ports
from slurm_nvl.health.gpus import read_gpus
from slurm_nvl.health.imex import read_imex
from slurm_nvl.health.links import nvlink_state
from slurm_nvl.health.saved import Saved, signals_in_files
from slurm_nvl.model.rules import worst_outcome
from slurm_nvl.model.settings import HealthSettings

IB, UP = "InfiniBand", "4: ACTIVE"
FOUR = [(IB, UP, 400, 0)] * 4
CARD = "mlx5_core 0000:03:00.0: {}:801:(pid 0): "
IMEX = """Nodes:
Node #0   - 10.9.0.1     - READY   - Version: 595.10
Node #1   * 10.9.0.2 *   - READY   - Version: 595.10
Node #2   - 10.9.0.3     - READY   - Version: 595.10

 Nodes From\\To  0   1   2
       0        C   !M! C
       1        C   C   C
       2        C   !M! C
Domain State: UP
"""
DCGM = "| Overall Health | Warning |\n"


def sysfs(folder, rows):
    for number, (layer, state, rate, downs) in enumerate(rows):
        files = {"board_id": f"MT_{layer}", "ports/1/state": state, "ports/1/link_layer": layer}
        counter = (
            "ports/1/counters/link_downed" if layer == IB else "device/net/e0/carrier_down_count"
        )
        for name, text in (files | {"ports/1/rate": f"{rate} Gb/sec (4X)", counter: downs}).items():
            (path := folder / f"mlx5_{number}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    return folder


def names(saved, **settings):
    return [signal.name for signal in signals_in_files(saved, HealthSettings(**settings), 4)]


def but(number, *row):
    return [row if index == number else each for index, each in enumerate(FOUR)]


ROCE = [("Ethernet", UP, 400, 0)] * 2


@pytest.mark.parametrize(
    ("checks", "settings", "found"),
    [
        ([FOUR], {"ib_ports": 4}, []),
        ([[*but(2, IB, "1: DOWN", 400, 0), ROCE[0]]], {"ib_ports": 4}, ["ib-missing"]),
        ([ROCE], {"ib_ports": 2}, []),
        ([FOUR + ROCE], {"ports": ("mlx5_4", "mlx5_5:1")}, []),
        ([FOUR + ROCE[:1]], {"ports": ("mlx5_4", "mlx5_5")}, ["ib-missing"]),
        ([but(1, IB, UP, 400, downs) for downs in (0, 9, 23)], {}, ["ib-flapping"]),
        ([but(1, IB, UP, 400, downs) for downs in (200, 201, 0, 1)], {}, []),  # and a reset
        ([[("Ethernet", UP, 400, downs)] for downs in (1, 2, 3, 4)], {}, ["ib-flapping"]),
        ([FOUR, but(1, IB, UP, 200, 0)], {}, ["ib-slow"]),
        ([but(1, IB, UP, 200, 0)], {"ib_ports": 4}, ["ib-slow"]),
        ([but(1, IB, UP, 200, 0)], {}, []),  # it may be for storage
        ([FOUR, but(1, IB, "1: DOWN", 10, 1)], {}, ["ib-down"]),
    ],
)
def test_ports(tmp_path, checks, settings, found):
    folders = [sysfs(tmp_path / str(number), rows) for number, rows in enumerate(checks)]
    assert names(Saved(infiniband=folders), **settings) == found


def test_flaps_are_forgotten_after_a_day():
    history, found = ports.PortHistory(), []
    for now, downs in ((0, 0), (1, 5), (86_000, 5), (87_000, 5)):
        port = ports.Port(True, False, 400, downs, "")
        found.append(len(list(ports.port_signals({"a:1": port}, HealthSettings(), history, now))))
    assert found == [0, 1, 1, 0]


MESSAGES = [
    ("nvme nvme2: Disabling device after reset failure: -19", "disk-dead", "retiring"),
    ("nvme nvme0: Removing after probe failure status: -19", "disk-dead", "retiring"),
    ("md/raid0md0: Disk failure on nvme2n1 detected, failing array.", "raid-failed", "retiring"),
    ("md/raid1:md1: Disk failure on sda2, disabling device.", "raid-degraded", "suspect"),
    ("md/raid:md1: Disk failure on sda2, disabling device.", "raid-degraded", "suspect"),
    ("EXT4-fs (md0): Remounting filesystem read-only", "disk-read-only", "retiring"),
    (
        "XFS (dm-3): Log I/O Error (0x2) detected.  Shutting down filesystem.",
        "disk-read-only",
        "retiring",
    ),
    ("BTRFS info (device nvme1n1p2 state EA): forced readonly", "disk-read-only", "retiring"),
    (CARD.format("poll_health") + "Fatal error 1 detected", "nic-failed", "retiring"),
    (
        CARD.format("poll_health") + "device's health compromised - reached",
        "nic-failed",
        "retiring",
    ),
    (CARD.format("port_module") + "Port module event[error]: module 0", "nic-cable", "suspect"),
    ("watchdog: BUG: soft lockup - CPU#7 stuck for 22s! [python:41]", "cpu-soft-lockup", "suspect"),
    (
        "NVRM: knvlinkDiscover_GH100: Getting peer0's postRxDetLinkMask failed!",
        "nvlink-discovery",
        "suspect",
    ),
]
PREFIXES = [
    *("", "[  212.440017] ", "[Sun Jan  3 04:00:00 2027] ", "3,912,212440017,-;"),
    *("Jan  3 04:00:00 n1 kernel: ", "2027-01-03T04:00:00+00:00 n1 kernel: [ 2.4] "),
    "kern  :err   : [ 2.4] ",
]


def in_a_log(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return signals_in_files(Saved(kernel_log=tmp_path / "log"), HealthSettings(), 4)


@pytest.mark.parametrize(("message", "name", "outcome"), MESSAGES)
def test_the_kernels_messages_in_every_form_of_log(tmp_path, message, name, outcome):
    assert message.encode().startswith((b"NVRM:", *kernel_messages.STARTS))  # for /dev/kmsg
    for prefix in PREFIXES:
        signals = in_a_log(tmp_path, f"{prefix}{message}\r\n")
        assert ([each.name for each in signals], worst_outcome(signals, {})[0]) == ([name], outcome)


@pytest.mark.parametrize(("message", "name"), [row[:2] for row in MESSAGES])
def test_a_log_that_was_saved_in_colour_or_pasted_from_a_page(tmp_path, message, name):
    coloured = f"\x1b[32m[ 2.4] \x1b[0m\x1b[31m{message}\x1b[0m\n"
    pasted = f"[ 2.4] {message}\n".replace(" ", "\N{NO-BREAK SPACE}")
    for text in (coloured, pasted):
        assert [each.name for each in in_a_log(tmp_path, text)] == [name]


@pytest.mark.parametrize("message", [message for message, _, _ in MESSAGES])
def test_no_name_of_a_program_or_file_fakes_one(tmp_path, message):
    fakes = [
        f"[ 2.4] a.out[42]: segfault at 0 in {message}",
        f"Jan  3 04:00:00 n1 kernel: a[42]: segfault at 0 in x kernel: {message}",
        f"[ 2.4] {message[:15]}[42]: segfault at 0 in {message[15:]}",
        f"Jan  3 04:00:00 n1 a[42]: {message}",
    ]
    assert in_a_log(tmp_path, "\n".join(fakes)) == []


def test_an_image_of_a_users_and_a_file_server_blame_no_node(tmp_path):
    lines = "EXT4-fs (loop3): Remounting filesystem read-only\nnfs: server fs1 not responding\n"
    assert in_a_log(tmp_path, lines) == []


def test_a_node_that_every_peer_refuses_is_cut_off_and_they_are_not():
    assert [signal.name for signal in read_imex(IMEX, False)] == ["imex-cut-off"]
    of_a_peer = IMEX.replace("* 10.9.0.2 *", "- 10.9.0.2").replace("- 10.9.0.1", "* 10.9.0.1 *")
    assert not list(read_imex(of_a_peer, False))


def nvlinks(board, *speeds):
    return "".join(
        f"GPU {gpu}: NVIDIA {board} (UUID: GPU-{gpu})\n"
        + "".join(f"\t Link {link}: {speed}\n" for link, speed in enumerate(own))
        for gpu, own in enumerate(speeds)
    )


FAST, HALF, OFF = "53.125 GB/s", "26.562 GB/s", "<inactive>"


@pytest.mark.parametrize(
    ("known", "second", "found"),
    [
        (True, [HALF, *[FAST] * 17], ["nvlink-slow"]),
        (False, [FAST] * 36, []),
        (False, [OFF, *[FAST] * 35], ["nvlink-down"]),
        (False, [OFF] * 36, ["fabric-no-links"]),
    ],
)
def test_nvlinks_at_half_speed_and_on_a_later_board(known, second, found):
    text = nvlinks("board", [FAST] * len(second), second)
    assert [signal.name for signal in nvlink_state(text, False, known)] == found


def later_board(*states):
    gpu = """<gpu><product_name>NVIDIA VR200</product_name><ecc_errors/><fabric><state>{}</state>
    <cliqueId>2</cliqueId><clusterUuid>0000000{}-0000-0000-0000-000000000000</clusterUuid></fabric>
    </gpu>"""
    gpus = (gpu.format(state, int(state == "Completed")) for state in states)
    return f"<nvidia_smi_log>{''.join(gpus)}</nvidia_smi_log>"


def test_a_fabric_is_expected_of_any_board_that_reports_a_domain_or_has_done_so():
    assert read_gpus(later_board("Completed", "Completed"), 2).in_rack
    for found in (
        read_gpus(later_board("Completed", "Not Started"), 2),
        read_gpus(later_board("Not Started"), 1, had_a_domain=True),
    ):
        assert [signal.name for signal in found.signals] == ["fabric-not-ready"]


@pytest.mark.parametrize("xml", ["", later_board("Completed")])
def test_a_gpu_with_no_handle_is_lost(xml):
    said = "Unable to determine the device handle for GPU1: 0000:01:00.0: Unknown Error\n"
    assert [signal.name for signal in read_gpus(said + xml, 1).signals] == ["gpu-lost"]


VARIATIONS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "pasted": lambda text: f"root@n1:~# a command\n{text}root@n1:~# ".encode(),
    "indented": lambda text: re.sub("(?m)^", "    ", text).encode(),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_saved_output_reads_alike_however_it_was_saved(tmp_path, variation):
    texts = {"nvlink": nvlinks("GB200", [FAST] * 17), "imex": IMEX, "dcgm": DCGM}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(VARIATIONS[variation](text))
    found = names(Saved(**{name: tmp_path / name for name in texts}))
    assert found == ["nvlink-down", "imex-cut-off", "dcgm-warning"]


def test_the_command_judges_each_file_and_names_one_that_it_cannot_read(tmp_path):
    (tmp_path / "imex").write_text(IMEX)
    (tmp_path / "other").write_text("something else\n")
    files = ["--imex=imex", "--dcgm=other", "--nvlink=other", "--infiniband=."]
    command = [sys.executable, "-m", "slurm_nvl", "health", "check", "--json", *files]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    found = [signal["name"] for signal in json.loads(done.stdout)["signals"]]
    assert found == ["unreadable-nvlink", "imex-cut-off", "unreadable-dcgm", "unreadable-ib"]
    assert done.returncode == 1
