"""Inside a lab: a stand-in for nvidia-smi, which prints a synthetic file for each node."""

from __future__ import annotations

import uuid
from pathlib import Path

from slurm_nvl.files.text import write_text
from slurm_nvl.lab import layout

FOLDER = Path("/var/lib/gpus")

_PROGRAM = f'#!/bin/sh\nexec cat "{FOLDER}/$(hostname).xml"\n'
_GPU = """\
\t<gpu id="00000000:0{index}:00.0">
\t\t<product_name>Synthetic GB200</product_name>
\t\t<fabric>
\t\t\t<state>Completed</state>
\t\t\t<status>Success</status>
\t\t\t<cliqueId>32766</cliqueId>
\t\t\t<clusterUuid>{cluster}</clusterUuid>
\t\t</fabric>
\t</gpu>
"""


def install(spec: layout.Spec) -> None:
    write_text(Path("/usr/local/bin/nvidia-smi"), _PROGRAM, 0o755)
    FOLDER.mkdir()
    count = layout.SHAPE.gpus_per_node
    for number, rack in enumerate(spec.inventory.racks, 1):
        gpus = "".join(_GPU.format(index=n, cluster=uuid.UUID(int=number)) for n in range(count))
        text = (
            f"<nvidia_smi_log>\n\t<attached_gpus>{count}</attached_gpus>\n{gpus}</nvidia_smi_log>\n"
        )
        for node in rack.nodes:
            (FOLDER / f"{node}.xml").write_text(text)
