"""Inside a lab: a stand-in for nvidia-smi, which prints synthetic files."""

from __future__ import annotations

import uuid
from pathlib import Path

from slurm_nvl.files.text import write_text
from slurm_nvl.lab import layout

FOLDER = Path("/var/lib/gpus")

_PROGRAM = f"""#!/bin/sh
[ "$1" = nvlink ] && exec cat "{FOLDER}/nvlink$2"
case "$1" in --query-gpu=utilization*) exec printf '0, 0\\n%.0s' 1 2 3 4; esac
exec cat "{FOLDER}/${{SLURMD_NODENAME:-$(hostname)}}.xml"
"""
_GPU = """\
\t<gpu id="00000000:0{index}:00.0">
\t\t<product_name>Synthetic GB200</product_name>
\t\t<gpu_recovery_action>None</gpu_recovery_action>
\t\t<ecc_errors><volatile><dram_uncorrectable>0</dram_uncorrectable></volatile></ecc_errors>
\t\t<fabric>
\t\t\t<state>Completed</state>
\t\t\t<status>Success</status>
\t\t\t<cliqueId>32766</cliqueId>
\t\t\t<clusterUuid>{cluster}</clusterUuid>
\t\t</fabric>
\t</gpu>
"""
_GPUS = range(layout.SHAPE.gpus_per_node)


def install(spec: layout.Spec) -> None:
    write_text(Path("/usr/local/bin/nvidia-smi"), _PROGRAM, 0o755)
    FOLDER.mkdir()
    for option, said in (("-s", "53.125 GB/s"), ("-e", "Total link recovery events: 0")):
        links = "".join(f"\t Link {link}: {said}\n" for link in range(18))
        text = "".join(f"GPU {index}: Synthetic GB200\n{links}" for index in _GPUS)
        (FOLDER / f"nvlink{option}").write_text(text)
    for node in spec.nodes:
        restore(node, spec)


def lose_one(node: str, spec: layout.Spec) -> None:
    _show(node, spec, _GPUS[:-1])


def restore(node: str, spec: layout.Spec) -> None:
    _show(node, spec, _GPUS)


def _show(node: str, spec: layout.Spec, present: range) -> None:
    cluster = uuid.UUID(int=spec.nodes.index(node) // spec.rack_size + 1)
    gpus = "".join(_GPU.format(index=index, cluster=cluster) for index in present)
    write_text(FOLDER / f".{node}", f"<nvidia_smi_log>\n{gpus}</nvidia_smi_log>\n")
    (FOLDER / f".{node}").replace(FOLDER / f"{node}.xml")  # also if a test has made that a pipe
