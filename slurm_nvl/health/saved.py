"""Judging saved output, with no node, Slurm or earlier check to go by."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.files.text import read_text
from slurm_nvl.health import links, ports
from slurm_nvl.health.dcgm import read_dcgm
from slurm_nvl.health.gpus import read_gpus
from slurm_nvl.health.imex import read_imex
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.rules import Signal, reconciled
from slurm_nvl.model.settings import HealthSettings


class Saved(NamedTuple):
    kernel_log: Path | None = None
    smi_xml: Path | None = None
    nvlink: Path | None = None
    imex: Path | None = None
    dcgm: Path | None = None
    infiniband: Sequence[Path] = ()  # copies of /sys/class/infiniband, the earliest first


def signals_in_files(saved: Saved, settings: HealthSettings, gpus: int | None) -> list[Signal]:
    signals: list[Signal] = []

    def add(probe: str, path: Path | None, read: Callable[[Path], Iterable[Signal]]) -> None:
        try:
            signals.extend(read(path) if path else ())
        except FileError as error:
            signals.append(Signal(f"unreadable-{probe}", str(error)))

    add("kernel-log", saved.kernel_log, _in_the_log)
    add("gpus", saved.smi_xml, lambda path: read_gpus(read_text(path), gpus).signals)
    starting = any(signal.name == "fabric-not-ready" for signal in signals)
    add("nvlink", saved.nvlink, lambda path: links.saved_nvlinks(read_text(path), starting))
    add("imex", saved.imex, lambda path: read_imex(read_text(path), busy=False))
    add("dcgm", saved.dcgm, lambda path: read_dcgm(read_text(path)))
    history = ports.PortHistory()
    for folder in saved.infiniband:
        add("ib", folder, lambda path: ports.port_signals(_ports_in(path), settings, history, 0))
    return reconciled(list(dict.fromkeys(signals)))


def _in_the_log(path: Path) -> Iterator[Signal]:
    with contextlib.closing(KernelLog(path)) as log:
        yield from log.read(to_the_end=True).signals.values()


def _ports_in(folder: Path) -> dict[str, ports.Port]:
    files = ports.files_in(folder)
    found = ports.read_ports("\n".join(f"{path}:{read_text(path).strip()}" for path in files))
    if not found:
        raise FileError(folder, "it has no CARD/ports/N/state: copy the files, and not the links")
    return found
