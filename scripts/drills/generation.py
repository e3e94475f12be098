"""scripts/generation."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from drills import options
from slurm_nvl.model.errors import NvlError

_GENERATE = (sys.executable, "-m", "slurm_nvl", "topology", "generate", "--slurm=26.05")
_READ_CSV = (sys.executable, "-c", "import csv, sys; list(csv.reader(open(sys.argv[1])))")
_ALIASES = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
_PAST_THE_LIMITS = {
    "a range of a billion nodes": "node,rack\nn[1-999999999],r1\n",
    "an alias for 2^60 values": f"a0: &a0 x\n{_ALIASES}racks: *a60\n",
}


def _measure(command: list[str], status: int, lines: int) -> tuple[float, float]:
    """Seconds and peak megabytes of the whole process: medians of five runs."""
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            printed = child.stdout.read().count(b"\n") if child.stdout else 0
            _, ended, usage = os.wait4(child.pid, 0)
        if (os.waitstatus_to_exitcode(ended), printed) != (status, lines):
            raise NvlError(f"{' '.join(command)} did not give the expected result")
        runs.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
    return statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs)


@click.command("generation")
def main() -> None:
    """Time 'topology generate' on synthetic tables with a row for each node."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inventory")
        first = None
        for racks in (1024, 10_240):
            with open(path, "w") as file:
                file.write("node,rack\n")
                file.writelines(
                    f"r{r:05}n{n:02},r{r:05}\n" for r in range(racks) for n in range(18)
                )
            seconds, megabytes = _measure([*_GENERATE, str(path)], 0, racks + 2)
            bare, _ = _measure([*_READ_CSV, str(path)], 0, 0)
            first = first or (seconds, megabytes)
            click.echo(
                f"{racks:,} racks: {seconds:.2f} s ({seconds / bare:.1f}x only reading the CSV), "
                f"{megabytes:.0f} MB; {seconds / first[0]:.1f}x the time and "
                f"{megabytes / first[1]:.1f}x the memory of the first"
            )
        start, _ = _measure([*_GENERATE[:3], "--version"], 0, 1)
        for what, text in _PAST_THE_LIMITS.items():
            path.write_text(text)
            seconds, _ = _measure([*_GENERATE, str(path)], 1, 0)
            click.echo(f"{what}: refused in {seconds:.2f} s, {seconds / start:.2f}x --version")


if __name__ == "__main__":
    options.run(main)
