"""Running a node's probes side by side, and reading what they print."""

from __future__ import annotations

import shlex
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_nvl.files.programs import Result, run_all
from slurm_nvl.health import dcgm, imex, links, ports
from slurm_nvl.health.gpus import read_gpus
from slurm_nvl.model.rules import Signal
from slurm_nvl.model.settings import HealthSettings

INFINIBAND = Path("/sys/class/infiniband")

_FELL_OFF_THE_BUS = 15  # an exit status of nvidia-smi
_SCRIPT = "script-"


@dataclass
class Baseline(ports.PortHistory):
    """What the probes have seen since the last boot or repair."""

    domain: str | None = None
    nvlinks: dict[str, list[int]] = field(default_factory=dict)


def run_probes(node: str, settings: HealthSettings) -> dict[str, Result]:
    commands = {
        "gpus": ["nvidia-smi", "-q", "-x"],
        "nvlink": ["nvidia-smi", "nvlink", "-s"],
        "nvlink-errors": ["nvidia-smi", "nvlink", "-e"],
    }
    for name, command in (("imex", ["nvidia-imex-ctl", "-N"]), ("dcgm", ["dcgmi", "health", "-c"])):
        if shutil.which(command[0]):
            commands[name] = command
    if files := list(map(str, ports.files_in(INFINIBAND))):
        commands["ib"] = ["grep", "-sH", ".", *files]  # a sick card can block whoever reads these
    commands |= {_SCRIPT + name: shlex.split(line) for name, line in settings.scripts.items()}
    commands = {name: each for name, each in commands.items() if name not in settings.skip}
    return dict(run_all(commands, settings.probe_timeout, variables={"SLURMD_NODENAME": node}))


def signals_in(
    results: dict[str, Result],
    settings: HealthSettings,
    baseline: Baseline,
    gpu_count: int | None,
    busy: bool,
    spans_nodes: bool | None = None,
) -> Iterator[Signal]:
    """The signals in the probes' results. This also updates `baseline`.

    `spans_nodes` is whether a job on this node has other nodes too, if that is known.
    """
    printed, now = {}, int(time.time())
    for name, result in sorted(results.items()):
        if result.status is None:
            yield Signal(f"hung-{name}", f"probe {name} hung for {settings.probe_timeout:g} s")
        elif name.startswith(_SCRIPT):
            yield from _script(name, result)
        else:
            printed[name] = result.output + result.errors
    if "gpus" in printed and (gpu_count or results["gpus"].status != 127):
        if results["gpus"].status == _FELL_OFF_THE_BUS:
            yield Signal("gpu-lost", "a GPU has fallen off the bus")
        gpus = read_gpus(printed["gpus"], gpu_count, had_a_domain=bool(baseline.domain))
        yield from gpus.signals
        baseline.domain = baseline.domain or gpus.domain
        if gpus.domain not in (None, baseline.domain):
            yield Signal("fabric-changed", "fabric has moved this node to another domain")
        if gpus.in_rack and "nvlink" in printed:
            starting = any(signal.name == "fabric-not-ready" for signal in gpus.signals)
            yield from links.nvlink_state(printed["nvlink"], starting, gpus.grace_blackwell)
        if gpus.in_rack and "nvlink-errors" in printed:
            yield from links.nvlink_recoveries(printed["nvlink-errors"], baseline.nvlinks, now)
    if "imex" in printed:
        yield from imex.read_imex(printed["imex"], busy, spans_nodes)
    if "dcgm" in printed:
        yield from dcgm.read_dcgm(printed["dcgm"])
    if "ib" in printed or ("ib" not in results and "ib" not in settings.skip):
        needs = settings if gpu_count else replace(settings, ib_ports=0, ports=())
        yield from ports.port_signals(ports.read_ports(printed.get("ib", "")), needs, baseline, now)


def imex_is_stopped(results: dict[str, Result]) -> bool:
    result = results.get("imex")
    return bool(result and imex.is_stopped(result.output + result.errors))


def _script(name: str, result: Result) -> Iterator[Signal]:
    """Yield a script's signal. Status 1 fails the node, as in NHC; others may be its own fault."""
    last = (result.output.strip() or result.errors.strip()).rpartition("\n")[2][:100]
    if result.status == 1:
        yield Signal(name, f"{name}: {last or 'it failed'}")
    elif result.status:
        yield Signal(f"unreadable-{name}", f"{name} ended with status {result.status}: {last}")
