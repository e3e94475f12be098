"""Probes and verdicts. Text written here is synthetic, in the vendors' formats."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_nvl.agent import checker
from slurm_nvl.agent.checker import Checked, Checker
from slurm_nvl.files import programs
from slurm_nvl.files.programs import Result
from slurm_nvl.health import links, probes
from slurm_nvl.health.dcgm import read_dcgm
from slurm_nvl.health.gpus import read_gpus
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.probes import Baseline, signals_in
from slurm_nvl.health.xid import signal_in
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.rules import Signal, reconciled, worst_outcome
from slurm_nvl.model.settings import Config, HealthSettings
from slurm_nvl.model.snapshot import Node
from slurm_nvl.slurm.memory import MemoryBackend, MemoryCluster

SAMPLES = Path(__file__).parents[4] / "shared" / "samples"
CASES = SAMPLES.with_name("cases")
LINK = "NETIR_LINK_DOWN  {}   XC0 i0 Link {} ({:#010x} 0x00000000)"
RECOVERY = "GPU recovery action changed from {} to {}"
GPU = """<gpu id="00000008:01:00.0"><product_name>NVIDIA GB200</product_name>
<gpu_recovery_action>None</gpu_recovery_action>
<ecc_errors><volatile><dram_uncorrectable>0</dram_uncorrectable></volatile>
<aggregate><dram_uncorrectable>7</dram_uncorrectable></aggregate></ecc_errors>
<remapped_rows><remapped_row_pending>No</remapped_row_pending>
<remapped_row_failure>No</remapped_row_failure></remapped_rows>
<fabric><state>Completed</state><status>Success</status><cliqueId>2</cliqueId>
<clusterUuid>00000001-0000-0000-0000-000000000001</clusterUuid>
<health><summary>Healthy</summary><bandwidth>Full</bandwidth></health></fabric>
<processes><process_info><process_name>GPU is lost</process_name></process_info></processes>
<power_smoothing>Insufficient Permissions</power_smoothing></gpu>"""
HOT = "clocks_event_reason_hw_thermal_slowdown"
BANKS = """<row_remapper_histogram><row_remapper_histogram_none>{} bank(s)
</row_remapper_histogram_none></row_remapper_histogram></remapped_rows>"""
BAD_MEMORY = ["memory-remap-failed", "memory-uncorrectable"]
IMEX = """Nodes:
Node #0   * 10.0.0.1 *         - {}                - Version: 580.173.02
Node #1   - 10.0.0.2           - UNAVAILABLE          - Version:

Domain State: {}
"""


def xml(old="", new="", count=4):
    return f"<nvidia_smi_log>{GPU.replace(old, new, 1)}{GPU * (count - 1)}</nvidia_smi_log>"


def per_link(line, but=()):
    def text(gpu, link):
        return f"\t Link {link}: {dict(but).get((gpu, link), line)}\n"

    gpus = [f"GPU {g}: NVIDIA GB200 (UUID: GPU-{g})\n" for g in range(4)]
    return "".join(head + "".join(text(g, n) for n in range(18)) for g, head in enumerate(gpus))


WELL = {
    "gpus": Result(0, xml()),
    "nvlink": Result(0, per_link("53.125 GB/s")),
    "nvlink-errors": Result(0, per_link("Total link recovery events: 3")),
}


def verdict(signals, rules=None):
    return Checked.of(list(signals), rules or {}).verdict


def probed(changes, baseline=None, busy=False, **settings):
    signals = signals_in(
        WELL | changes, HealthSettings(**settings), baseline or Baseline(), 4, busy
    )
    return verdict(signals)


def xid(number, text="x"):
    return f"NVRM: Xid (PCI:0018:01:00): {number}, {text}\n"


def command(*arguments, **variables):
    line = [sys.executable, "-m", "slurm_nvl", "health", "check", "--json", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)
    said = json.loads(done.stdout)
    assert done.returncode == (said["verdict"] != "healthy")
    return said["verdict"], sorted({each["name"] for each in said["signals"]})


@pytest.mark.parametrize(
    ("number", "text", "expected"),
    [
        *(
            (number, "pid=1, name=a, x", "failed")
            for number in (48, 64, 79, 95, 119, 120, 140, 143)
        ),
        *((number, "pid=1, name=Fatal, x", "healthy") for number in (13, 31, 43, 45, 137)),
        *((number, LINK.format("Fatal", "07", 0x0210E5C6), "failed") for number in range(144, 151)),
        (144, "pid=9, name=Nonfatal, " + LINK.format("Fatal", "-1", 0), "failed"),
        (148, LINK.format("Fatal", "07", 38 << 20), "failed"),
        (149, LINK.format("Fatal", "07", 38 << 20), "healthy"),
        (149, LINK.format("Fatal", "07", 40 << 20 | 1 << 26), "healthy"),
        (145, "pid=9, name=a Fatal b, " + LINK.format("Nonfatal", "00", 0), "healthy"),
        (154, RECOVERY.format("0x0 (None)", "0x1 (GPU Reset Required)"), "failed"),
        (154, RECOVERY.format("0x0 (None)", "0x2 (Node Reboot Required)"), "failed"),
        (154, RECOVERY.format("0x1 (GPU Reset Required)", "0x0 (None)"), "healthy"),
        (149, "pid=9, name=Fatal, in some other form", "suspect"),
        (790, "unknown", "suspect"),
    ],
)
def test_which_events_blame_the_node(number, text, expected):
    assert verdict([signal_in(f"3,812,55,-;{xid(number, text)}")]) == expected


def test_a_sites_rules_come_first():
    assert verdict([signal_in(xid(94))], {"xid-9?": "failed"}) == "failed"
    assert verdict([signal_in(xid(79))], {"xid-79": "suspect"}) == "suspect"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (xml(), "healthy"),
        (xml(count=3), "failed"),
        (xml("failure>No", "failure>Yes"), "failed"),
        (xml("pending>No", "pending>Yes"), "suspect"),
        (xml("able>0", "able>2"), "failed"),
        *((xml(">None", f">{action}"), "failed") for action in ("Reset", "Reboot")),
        (xml(">None", ">Drain P2P"), "suspect"),
        *((xml(">None", f">{blank}"), "healthy") for blank in ("N/A", "Not Supported")),
        (xml(">Healthy", ">N/A"), "healthy"),
        (xml(">Full", ">Not Supported"), "healthy"),
        (xml(">Full", ">Degraded"), "suspect"),
        (xml(">Success", ">Insufficient Resources"), "failed"),
        (xml("Completed</state><status>Success", "In Progress</state><status>N/A"), "suspect"),
        (
            xml("00000001-0000-0000-0000-000000000001", "00000000" + "-0000" * 3 + "-" + "0" * 12),
            "suspect",
        ),
        (xml("Id>2", "Id>3"), "suspect"),
        (xml(">Success", ">GPU is lost"), "failed"),
        (xml(">Success", ">Unknown Error"), "failed"),
        (xml(">Success", ">Insufficient Permissions"), "suspect"),
        *(
            (xml("</ecc_errors>", f"<{tag}>{said}</{tag}></ecc_errors>"), expected)
            for tag, said, expected in (
                ("unrepairable_memory", "Yes", "failed"),
                ("unrepairable_memory", "N/A", "healthy"),
                ("channel_repair_pending", "Yes", "suspect"),
                ("tpc_repair_pending", "Yes", "suspect"),
            )
        ),
        *(
            (xml("</gpu>", f"<{group}><{tag}>{said}</{tag}></{group}></gpu>"), expected)
            for group, tag, said, expected in (
                ("clocks_event_reasons", "clocks_event_reason_sw_power_cap", "Active", "healthy"),
                ("clocks_event_reasons", HOT, "Active", "suspect"),
                ("clocks_event_reasons", HOT, "Not Active", "healthy"),
                ("gpu_reset_status", "reset_required", "Yes", "failed"),
                ("gpu_reset_status", "drain_and_reset_recommended", "Yes", "suspect"),
                ("retired_pages", "pending_retirement", "Yes", "suspect"),
            )
        ),
        (xml("</health>", "<partition_assigned>False</partition_assigned></health>"), "suspect"),
        (xml("</remapped_rows>", BANKS.format(0)), "healthy"),
        (xml("</remapped_rows>", BANKS.format(2)), "suspect"),
        (xml() + "\nWARNING: infoROM is corrupted at gpu 0008:01:00.0", "suspect"),
        ("No devices were found\n", "failed"),
        # Unknown or unreadable
        (xml(">None", ">Unknown Error"), "suspect"),
        (xml("able>0", "able>many"), "suspect"),
        (xml()[:-200], "suspect"),
        (f"<nvidia_smi_log>{'<gpu/>' * 4}</nvidia_smi_log>", "suspect"),
        ('<!DOCTYPE a [<!ENTITY e "None">]>' + xml(">None", ">&e;"), "suspect"),
        (
            "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
            "suspect",
        ),
        ("", "suspect"),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)
def test_what_the_gpus_say(text, expected):
    assert verdict(read_gpus(text, 4).signals) == expected


@pytest.mark.skipif(not SAMPLES.exists(), reason="the public samples are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "expected", "signals"),
    [
        ("real-gb200.xml", "healthy", []),
        ("real-h100.xml", "healthy", []),
        ("mock-gb200-lost.xml", "failed", ["gpu-lost", *BAD_MEMORY]),
        ("mock-gb200-ecc-injected.xml", "failed", BAD_MEMORY),
        ("mock-gb200-fabric-degraded.xml", "suspect", ["fabric-unhealthy"]),
        ("real-xid-119.log", "failed", ["xid-119"]),
    ],
)
def test_public_samples(tmp_path, name, expected, signals):
    config = tmp_path / "nvl.yaml"
    config.write_text("rack: {gpus_per_node: 2}" * name.startswith("mock"))
    option = "--smi-xml" if name.endswith("xml") else "--kernel-log"
    assert command(option, SAMPLES / name, "--config", config) == (expected, signals)


@pytest.mark.skipif(not CASES.exists(), reason="the shared cases are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "probe", "expected"),
    [
        ("gpu-off-the-bus-without-xid.log", "log", "failed"),
        ("xid-154-drain-and-reset.log", "log", "retiring"),
        ("fabric-status-unknown-error.xml", "gpus", "failed"),
        ("unrepairable-memory.xml", "gpus", "failed"),
        ("recovery-action-needs-no-reset.xml", "gpus", "suspect"),
        ("dcgm-fails-only-for-imex.txt", "dcgm", "healthy"),
        ("imex-up-but-node-cut-off.txt", "imex", "suspect"),
        ("imex-off-during-a-one-node-job.txt", "imex", "healthy"),
        ("gpu-with-no-nvlink-up.txt", "nvlink", "failed"),
    ],
)
def test_shared_cases(name, probe, expected):
    if probe == "log":
        signals = KernelLog(CASES / name).read(to_the_end=True).signals.values()
    else:
        results = WELL | {probe: Result(0, (CASES / name).read_text())}
        signals = signals_in(results, HealthSettings(), Baseline(), 4, busy=True)
    assert worst_outcome(signals, {})[0] == expected


def test_a_retiring_node_is_suspect_in_the_json(tmp_path):
    (path := tmp_path / "smi.xml").write_text(xml(">None", ">Drain and Reset"))
    line = [sys.executable, "-m", "slurm_nvl", "health", "check", "--json", "--smi-xml", path]
    done = subprocess.run(line, capture_output=True, text=True)
    said = json.loads(done.stdout)
    assert (done.returncode, said["verdict"], said["retiring"]) == (1, "suspect", True)


@pytest.mark.parametrize(
    ("logged", "action", "expected"),
    [
        ([], "None", "failed"),
        ([94], "None", "retiring"),
        ([], "Drain and Reset", "retiring"),
        ([94, 95], "None", "failed"),
        ([94], "Reset", "failed"),
    ],
)
def test_a_contained_error_does_not_fail_the_node_by_its_count(logged, action, expected):
    counted = read_gpus(xml("able>0", "able>1").replace(">None", f">{action}", 1), 4).signals
    signals = reconciled([*(signal_in(xid(number)) for number in logged), *counted])
    assert worst_outcome(signals, {})[0] == expected


def test_saved_files(tmp_path):
    log = tmp_path / "log"
    assert command("--kernel-log", log) == ("suspect", ["unreadable-kernel-log"])
    log.write_text(xid(79) + "[    0.000000] Linux version 6.8.0\n" + xid(13).strip(), "utf-16")
    assert command("--kernel-log", log) == ("healthy", ["xid-13"])
    log.write_text("NVRM: Xid (PCI:0018:0")
    assert command("--kernel-log", log) == ("suspect", ["unreadable-xid"])
    text = "".join(xid(79, f"pid={pid**3}") for pid in range(500))
    for data in (gzip.compress(text.encode(), mtime=0), text.encode("utf-16-le")):
        log.write_bytes(data)
        assert command("--kernel-log", log) == ("suspect", ["unreadable-kernel-log"])


@pytest.mark.parametrize(
    ("name", "result", "expected"),
    [
        ("gpus", Result(None), "failed"),
        ("gpus", Result(15, "Unable to determine the device handle"), "failed"),
        ("gpus", Result(127, errors="cannot run nvidia-smi"), "suspect"),
        ("nvlink", Result(0, per_link("53.125 GB/s", {(1, 4): "<inactive>"})), "suspect"),
        ("nvlink", Result(0, "NVML: Unable to retrieve NVLink information"), "suspect"),
        ("imex", Result(0, IMEX.format("READY", "UP")), "healthy"),
        ("imex", Result(0, IMEX.format("READY", "DEGRADED")), "healthy"),
        ("imex", Result(0, IMEX.format("UNAVAILABLE", "DOWN")), "healthy"),
        ("imex", Result(0, "what?"), "suspect"),
        ("imex", Result(None), "suspect"),
        ("dcgm", Result(0, "| Overall Health            | Healthy   |"), "healthy"),
        ("dcgm", Result(0, "| Overall Health            | Failure   |"), "suspect"),
        (
            "dcgm",
            Result(1, "Error: unable to establish a connection to the specified host"),
            "healthy",
        ),
        ("script-nhc", Result(0), "healthy"),
        ("script-nhc", Result(1, "ERROR:  nhc:  Health check failed"), "failed"),
        ("script-nhc", Result(127), "suspect"),
    ],
)
def test_other_probes(name, result, expected):
    assert probed({name: result}) == expected


POWER = (
    "Detected clocks event due to power violation in GPU 1. Monitor the power conditions. This GPU "
    "can still perform workload."
)
NO_IMEX = (
    "IMEX domain status is DOWN (unhealthy) Check IMEX installation, configuration, domain and "
    "daemon status, and network connectivity."
)
SAW_XID = (
    "Detected XID {0} for GPU 1 Please consult the documentation. (triggered by XID {0}: An Error)"
)


def dcgm_table(*systems):
    """Each system is DCGM's word for it and then its incidents."""
    overall = min(word for word, *_ in systems)
    rows = [("Overall Health", overall), ("GPU", ""), ("-> 1", overall), ("   -> Errors", "")]
    for word, *incidents in systems:
        rows.append(("      -> Some system", word))
        rows += [("", text) for text in textwrap.wrap(", ".join(incidents), 50)]
    return "".join(f"| {label:25} | {value:56} |\n" for label, value in rows)


@pytest.mark.parametrize(
    ("systems", "expected"),
    [
        ([("Warning", POWER)], ["power"]),
        ([("Warning", POWER.replace("clocks event", "clock throttling"))], ["power"]),
        ([("Warning", POWER.replace("power violation", "thermal violation"))], ["warning"]),
        ([("Warning", POWER), ("Failure", NO_IMEX, NO_IMEX)], ["power", "imex", "imex"]),
        ([("Failure", NO_IMEX, "GPU 1's NvLink link 3 is currently down")], ["imex", "failure"]),
        ([("Failure", f"{NO_IMEX} GPU 1's NvLink link 3 is down")], ["imex", "failure"]),
        ([("Warning", POWER, "Something new.")], ["power", "warning"]),
        ([("Warning", POWER), ("Failure",)], ["power", "failure"]),
        ([("Warning", SAW_XID.format(31), SAW_XID.format(62))], ["harmless-xid", "warning"]),
        ([("Failure", "Found 1 faulty memory elements on GPU 1")], ["memory-unrepairable"]),
        (
            [("Failure", "Detected 2 volatile double-bit ECC error(s) in GPU 1. Drain the GPU.")],
            ["memory-uncorrectable"],
        ),
        (
            [("Failure", "GPU 1 has fallen off the bus (triggered by XID 79: GPU 1 has fallen)")],
            ["gpu-lost"],
        ),
        (
            [("Failure", "GPU 1 operating at less. Recovery action: 4 (DRAIN_AND_RESET). Wait.")],
            ["recovery-drain-and-reset"],
        ),
        (
            [("Warning", "Detected 3 link recovery successful events counter NvLink errors")],
            ["link-recovered"],
        ),
    ],
)
def test_dcgms_incidents_are_judged_one_by_one(systems, expected):
    for text in (table := dcgm_table(*systems), table.replace("\n", "\r\n")):
        assert [each.name.removeprefix("dcgm-") for each in read_dcgm(text)] == expected


def imex_domain(own, cells, unavailable=()):
    """`cells` are the connections of this node."""
    count = len(cells.split())
    text = "Nodes:\n"
    for n in range(count):
        address = f"* 10.0.0.{n} *" if n == own else f"- 10.0.0.{n}  "
        text += f"Node #{n}  {address}  - {'UNAVAILABLE' if n in unavailable else 'READY'}\n"
    text += f"\n Nodes From\\To  {'  '.join(map(str, range(count)))}\n"
    text += "".join(f"   {n}    {cells if n == own else 'C  ' * count}\n" for n in range(count))
    return f"{text}Domain State: {'DEGRADED' if unavailable else 'UP'}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (imex_domain(3, "C C C C"), "healthy"),
        (imex_domain(0, "C"), "healthy"),
        (imex_domain(3, "!M! !M! *D* C"), "suspect"),
        (imex_domain(0, "C C C !M!"), "healthy"),  # a neighbour of that node
        (imex_domain(0, "C C !V! !V!"), "suspect"),
        (imex_domain(0, "C N N N", unavailable=(1, 2, 3)), "healthy"),
        (imex_domain(11, "N " * 11 + "C"), "suspect"),
    ],
    ids=range(7),
)
def test_a_node_that_imex_has_cut_off(text, expected):
    assert probed({"imex": Result(0, text)}) == expected


@pytest.mark.parametrize(("sizes", "expected"), [([1, 1], "healthy"), ([1, 2], "suspect")])
def test_imex_is_needed_only_by_a_job_that_spans_nodes(
    node, monkeypatch, tmp_path, sizes, expected
):
    stopped = WELL | {"imex": Result(0, IMEX.format("UNAVAILABLE", "DOWN"))}
    monkeypatch.setattr(checker, "run_probes", lambda *_: stopped)
    slurm = MemoryBackend(cluster := MemoryCluster([Rack("r", ("n", "m"))]))
    slurm.setting = lambda name: str(tmp_path)
    for size in sizes:
        (tmp_path / f"n_{cluster.submit(size)}.0").touch()
    cluster.sleep(1)
    assert Checker("n", node.config, slurm).check(False).signals[-1].verdict({}) == expected


def test_a_gpu_with_no_link_up():
    none_up = Result(0, per_link("53.125 GB/s", {(2, link): "<inactive>" for link in range(18)}))
    signals = signals_in(WELL | {"nvlink": none_up}, HealthSettings(), Baseline(), 4, False)
    assert worst_outcome(signals, {}) == ("failed", "fabric has no NVLink up for GPU 2")  # shared
    listed = "GPU 9: NVIDIA GB200\n" + WELL["nvlink"].output
    assert probed({"nvlink": Result(0, listed, "NVML: ... as all links are inActive")}) == "failed"
    assert probed({"nvlink": Result(0, listed, "NVML: Unknown Error")}) == "suspect"
    booting = Result(0, xml("Completed</state><status>Success", "In Progress</state><status>N/A"))
    assert probed({"nvlink": none_up, "gpus": booting}) == "suspect"


def test_imex_is_needed_only_in_a_job():
    assert probed({"imex": Result(0, IMEX.format("UNAVAILABLE", "DOWN"))}, busy=True) == "suspect"


def test_other_boards_may_have_inactive_links_and_no_fabric_manager_is_asked_for(monkeypatch):
    no_domain = "00000000-0000-0000-0000-000000000000"
    other = Result(0, re.sub("0+1-[-0]+1", no_domain, xml().replace("GB200", "H100 PCIe")))
    assert probed({"gpus": other, "nvlink": Result(0, per_link("<inactive>"))}) == "healthy"
    monkeypatch.setenv("PATH", "/nowhere")
    assert set(probes.run_probes("n", HealthSettings())) - {"ib"} == set(WELL)


def test_a_node_that_changes_domain():
    baseline = Baseline()
    assert probed({}, baseline) == "healthy"
    assert probed({"gpus": Result(0, xml().replace("Id>2", "Id>3"))}, baseline) == "suspect"


def test_a_recovery_counter_that_keeps_rising():
    kept = {}

    def after(day, everywhere, one):
        line = "Total link recovery events: {}".format
        text = per_link(line(everywhere), {(2, 7): line(one)})
        return [each.text for each in links.nvlink_recoveries(text, kept, day * 86_400)]

    assert [after(0, 5, 90), after(1, 6, 91), after(2, 7, 92), after(3, 7, 93)] == [[]] * 4
    assert after(4, 7, 94) == after(5, 7, 94) == ["link 7 of GPU 2 keeps recovering"]
    assert after(7, 7, 94) == []


def test_infiniband_ports(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "INFINIBAND", tmp_path)
    baseline = Baseline()

    def with_states(*states, **settings):
        for number, state in enumerate(states):
            (tmp_path / f"mlx5_{number}/ports/1").mkdir(parents=True, exist_ok=True)
            (tmp_path / f"mlx5_{number}/ports/1/state").write_text(f"{state}\n")
        only = HealthSettings(skip=(*WELL, "imex", "dcgm"))
        return probed(probes.run_probes("n", only), baseline, **settings)

    assert with_states(ib_ports=1) == "failed"
    assert with_states("4: ACTIVE", "1: DOWN") == "healthy"
    assert with_states("4: ACTIVE", "1: DOWN", ib_ports=2) == "failed"
    assert with_states("1: DOWN", "1: DOWN") == "suspect"


def test_the_time_limit_holds_for_a_process_that_cannot_be_killed(monkeypatch):
    spared = []
    monkeypatch.setattr(os, "killpg", lambda group, number: spared.append(group))
    ((_, result),) = programs.run_all({"probe": ["sleep", "3600"]}, 0.1)
    assert (result.status, len(spared), spared[0] > 1) == (None, 1, True)
    os.kill(spared[0], signal.SIGKILL)  # which fails unless it is still there


def test_log_is_read_on_through_truncation_and_rotation(tmp_path):
    path, position = tmp_path / "kern.log", ""

    def after(text, mode="a"):
        nonlocal position
        with open(path, mode, newline="") as file:
            file.write(text)
        log = KernelLog(path, position)
        found = list(log.read().signals)
        position = log.position
        return found

    assert after("filler\n" * 100_000 + xid(1).replace("\n", "\r") + xid(2)[:20]) == ["xid-1"]
    assert after(xid(2)[20:]) == ["xid-2"]
    assert after("") == []
    assert after(xid(3) + "longer\n" * 200_000, "w") == ["xid-3"]
    path.rename(tmp_path / "kern.log.1")
    assert after(xid(4)) == ["xid-4"]


def test_the_kernels_own_log_is_read_on_by_record_number(monkeypatch):
    lines = [(3, xid(1)), (3, xid(2)), None, (12, xid(3)), (3, xid(4) + " SUBSYSTEM=pci\n")]
    records = iter(enumerate(lines))

    def read(device, size):
        number, line = next(records, (0, 0))
        if not line:
            raise BrokenPipeError if line is None else BlockingIOError
        return f"{line[0]},{number},55,-;{line[1]}".encode()

    log = KernelLog(Path("/dev/null"), "0")
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read)
        found = list(log.read().signals)
    log.close()
    assert (found, log.position) == (["xid-2", "xid-4"], "4")


class Slurm:
    def __init__(self):
        self.state, self.up = Node("n", partitions=frozenset({"gpu"}), comment="ours"), True
        self.started = 0

    def node(self, name):
        if not self.up:
            raise SlurmError("no controller")
        return self.state

    def setting(self, name):
        return {"BOOT_TIME": str(self.started)}[name]

    def set_node_comment(self, name, comment):
        self.set(comment=comment)

    def set(self, **fields):
        self.state = replace(self.state, **fields)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "run_probes", lambda *_: WELL)
    monkeypatch.setattr(checker, "_BOOT_ID", tmp_path / "boot")
    (tmp_path / "boot").write_text("first")
    slurm = Slurm()
    settings = HealthSettings(kernel_log=str(tmp_path / "log"), state_dir=str(tmp_path / "state"))

    def check(logged="", report=True):
        with open(tmp_path / "log", "a") as log:
            log.write(logged)
        return check.checker.check(report).verdict, slurm.state.comment

    check.config = Config(health=settings)
    check.slurm, check.checker = slurm, Checker("n", check.config, slurm)
    return check


def test_events_from_before_the_first_check_drain_nothing(node):
    assert node(xid(79)) == ("suspect", "ours [nvl suspect: Xid 79]")


def test_a_routine_check_asks_slurm_only_at_first_when_reminded_and_about_a_fault(node, tmp_path):
    def asks():
        calls.clear()
        node.checker.check_routinely()
        return bool(calls)

    calls, answer = [], node.slurm.node
    node.slurm.node = lambda name: calls.append(name) or answer(name)
    (tmp_path / "log").touch()
    assert [asks(), asks()] == [True, False]
    node.slurm.set(states=frozenset({"drain"}), reason="nvl: lost")
    node.checker.remind()
    assert [asks(), asks(), node.slurm.state.comment] == [True, True, "ours [nvl clean: 2]"]
    node.slurm.set(states=frozenset({"idle"}), reason="")
    assert [asks(), asks(), node.slurm.state.comment] == [True, False, "ours"]
    (tmp_path / "log").write_text(xid(79))
    assert [asks(), node.slurm.state.comment] == [True, "ours [nvl failed: Xid 79]"]


def test_a_report_that_a_controller_died_with_is_made_again(node):
    node()
    assert node(xid(79)) == ("failed", "ours [nvl failed: Xid 79]")
    node.slurm.set(comment="ours")
    node.slurm.started = int(time.time()) + 1
    assert node() == ("failed", "ours [nvl failed: Xid 79]")


@pytest.mark.parametrize("ending", ["boot", "reset", "resume"])
def test_a_fatal_event_holds_until_a_boot_or_a_repair(node, tmp_path, ending):
    assert node() == ("healthy", "ours")
    assert node(xid(79), report=False) == ("failed", "ours")
    node.slurm.up = False
    assert node() == ("failed", "ours")
    node.slurm.up = True
    assert node() == ("failed", "ours [nvl failed: Xid 79]")
    node.slurm.set(states=frozenset({"drain"}), reason="nvl: Xid 79", comment="ours")
    assert node() == ("failed", "ours")
    if ending == "resume":
        node.slurm.set(states=frozenset({"idle"}), reason="")
        assert node() == ("healthy", "ours")
        return
    (tmp_path / "boot").write_text("second") if ending == "boot" else node.checker.reset()
    assert [node()[1][-2] for _ in range(4)] == ["1", "2", "3", "3"]
    assert node(xid(48)) == ("failed", "ours")


RETIRES = ("suspect", "ours [nvl suspect: retiring: Xid 94]")


def test_a_node_retires_until_it_is_repaired(node, monkeypatch):
    node()
    assert node(xid(94)) == RETIRES
    node.checker.report_findings([Signal("nvlink-down", "less grave")])
    assert node.slurm.state.comment == RETIRES[1]
    later = checker.time.time() + 3 * 86_400
    monkeypatch.setattr(checker.time, "time", lambda: later)
    assert node() == RETIRES
    for reason in ("nvl-retiring: Xid 94", "nvl: Xid 94"):
        node.slurm.set(states=frozenset({"drain"}), reason=reason, comment="ours")
        assert node() == ("suspect", "ours")  # and no clean check
    node.slurm.set(states=frozenset({"idle"}), reason="")
    assert node() == ("healthy", "ours")


@pytest.mark.parametrize("reason", ["nvl-retiring: Xid 94", "an administrator's"])
def test_a_retiring_node_still_reports_a_failure(node, reason):
    node()
    assert node(xid(94)) == RETIRES
    node.slurm.set(states=frozenset({"allocated", "drain"}), reason=reason, comment="ours")
    assert node(xid(79)) == ("failed", "ours [nvl failed: Xid 79]")


def test_a_change_of_bandwidth_mode_leaves_no_suspect(node):
    node()
    assert node(xid(154, RECOVERY.format("0x0 (None)", "0x3 (Drain P2P)")))[0] == "suspect"
    assert node(xid(154, RECOVERY.format("0x3 (Drain P2P)", "0x0 (None)"))) == ("healthy", "ours")


def test_a_fault_is_reported_even_if_the_record_cannot_be_kept(node, tmp_path):
    (tmp_path / "state").touch()
    (tmp_path / "log").touch()
    node.checker.report_events([Signal("xid-79", "Xid 79")])
    assert node.slurm.state.comment == "ours [nvl failed: Xid 79]"


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: Xid ():79[4242]: segfault at 0 ip 0 sp 0 error 4 in a.out[0+1000]",
        "NVRM: Xid (PCI:[4242]: segfault at 0 ip 0 sp 0 error 4 in 0018:01:00): 79,[0+1000]",
        "a[4242]: segfault at 0 ip 0 sp 0 error 4 in NVRM: Xid (PCI:0018:01:00): 79, x[0+1000]",
        "traps: a[4242] general protection fault ip:0 sp:0 error:0 in : Linux version 6.8[0+1]",
    ],
)
def test_a_program_cannot_forge_a_fault_or_a_boot_by_its_name(tmp_path, line):
    (log := tmp_path / "log").write_text(f"[ 1.5] {xid(48)}[ 2.5] {line}\n")
    reading = KernelLog(log).read()
    assert (list(reading.signals), reading.rebooted) == (["xid-48"], False)


@pytest.mark.parametrize("address", ["0000:01:00", "PCI:0000:9b:00", "PCI:0000:01:00 GPU-I:05"])
def test_the_drivers_forms_of_an_address(address):
    line = f"Feb 3 10:00:00 n1 kernel: [9.5] NVRM: Xid ({address}): 79, pid=1, name=a[1], gone"
    assert signal_in(line).name == "xid-79"


def test_probes_that_began_before_a_repair_do_not_fail_the_node_again(node, monkeypatch):
    lost = WELL | {"gpus": Result(6, "No devices were found")}
    results = iter([lost, lost, WELL])
    monkeypatch.setattr(checker, "run_probes", lambda *_: next(results))
    assert node()[0] == "failed"
    node.slurm.set(comment="ours")  # drained, repaired and resumed while the next probes ran
    assert node() == ("healthy", "ours")
