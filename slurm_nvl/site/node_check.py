"""doctor's look at the compute nodes. On each of them, this module is the program that answers."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import slurm_nvl
from slurm_nvl.files.programs import Result, run_all

_ANSWER = "slurm-nvl finds: "  # a login's banner may come before it


class Findings(NamedTuple):
    faults: dict[str, str]  # by node
    unasked: dict[str, str]  # likewise: why it gave no answer


def ask(commands: Mapping[str, list[str]], files: Mapping[Path, bytes], limit: float) -> Findings:
    """Check that each node has our release and `files`. `commands` are its remote shell."""
    digests = {str(path): hashlib.sha256(data).hexdigest() for path, data in files.items()}
    # One word that no shell changes, as ssh passes it through one and srun does not.
    wanted = base64.b32encode(json.dumps([slurm_nvl.__version__, digests]).encode()).decode()
    program = [sys.executable, "-I", "-m", __name__, wanted]
    found = Findings({}, {})
    for node, result in run_all({n: [*shell, *program] for n, shell in commands.items()}, limit):
        _, answered, fault = result.output.partition(_ANSWER)
        if answered:
            if fault.strip():
                found.faults[node] = fault.strip()
        elif sys.executable in result.errors:  # in the shell's complaint, or in Python's own
            found.faults[node] = f"{sys.executable} cannot run this release of slurm-nvl"
        else:
            found.unasked[node] = _why_silent(result, node, limit)
    return found


def _why_silent(result: Result, node: str, limit: float) -> str:
    if result.status is None:
        return f"no answer in {limit:g} s"
    return result.errors.strip().rpartition("\n")[2].replace(node, "NODE")[:120] or "no answer"


def _faults(version: str, digests: Mapping[str, str]) -> Collection[str]:
    faults = [] if version == slurm_nvl.__version__ else [f"slurm-nvl is {slurm_nvl.__version__}"]
    for path, digest in digests.items():
        try:
            if hashlib.sha256(Path(path).read_bytes()).hexdigest() != digest:
                faults.append(f"{path} is not the controller's")
            elif path.endswith(".sh") and ~os.stat(path).st_mode & 0o111:
                faults.append(f"{path} is not executable")
        except OSError as error:
            faults.append(f"{path}: {error.strerror}")
    return faults


if __name__ == "__main__":
    print(_ANSWER + "; ".join(_faults(*json.loads(base64.b32decode(sys.argv[1])))))
