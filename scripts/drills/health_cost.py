"""scripts/health-cost."""

from __future__ import annotations

import statistics

import click

from drills import options
from harness.cluster import Cluster, cluster
from slurm_nvl.lab.layout import Spec, kernel_log
from slurm_nvl.model.errors import LabError

_NODE = "r01n01"
_LOG = str(kernel_log(_NODE))
# Gives a command's exit status, CPU seconds with its children's, and peak kilobytes.
_METER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, used = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
# Ordinary lines, an application's Xid among every thousand, and a fatal one at the very end.
_FILLER = """
import sys
line = "[%12.6f] mlx5_core 0000:03:00.0 ib0: port module event: module 0, cable plugged\\n" % 1
block = line * 999 + "NVRM: Xid (PCI:0018:01:00): 13, pid=1, name=a, Graphics Exception\\n"
with open(sys.argv[1], "a") as log:
    for _ in range(int(sys.argv[2]) * 10**6 // len(block)):
        log.write(block)
    log.write("NVRM: Xid (PCI:0018:01:00): 79, pid=1, name=a, GPU has fallen off the bus.\\n")
"""
# Real output has about 2,300 lines, most of them clock rates.
_PADDING = (
    "import sys; p = sys.argv[1]; t = open(p).read(); "
    "open(p, 'w').write(t.replace('</gpu>', '<clock>2062 MHz</clock>\\n' * 1200 + '</gpu>'))"
)
_TOOLS = "nvidia-smi -q -x; nvidia-smi nvlink -s; nvidia-smi nvlink -e"
_CHECK = ("slurm-nvl", "health", "check", "--node", _NODE)
# From the moment of logging to that of the watcher's line that Slurm has the report.
_DELAY = """
import datetime, sys, time
with open("/var/log/slurm/watcher.out") as said:
    said.read()
    with open(sys.argv[1], "a") as log:
        log.write("NVRM: Xid (PCI:0018:01:00): 79, pid=1, name=a, GPU has fallen off the bus.\\n")
        start = time.time()
    while "reported" not in (line := said.readline()) and time.time() < start + 30:
        time.sleep(0.02)
print(datetime.datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f").timestamp() - start)
"""


def _cost(lab: Cluster, status: int, *command: str) -> tuple[float, float]:
    """CPU seconds and peak megabytes: medians of nine runs."""
    meter = ("env", f"SLURMD_NODENAME={_NODE}", "python3", "-c", _METER)
    runs = [lab.run(*meter, *command, root=True).split() for _ in range(9)]
    if {int(run[0]) for run in runs} != {status}:
        raise LabError(f"{command[0]} did not give the expected verdict")
    seconds, kilobytes = (statistics.median(float(run[at]) for run in runs) for at in (1, 2))
    return seconds, kilobytes / 1024


@click.command("health-cost")
@options.releases
def main(releases: tuple[str, ...]) -> None:
    """The CPU and memory of a node's check, and how soon the watcher reports."""
    for release in releases:
        with cluster(Spec(1, release)) as lab:
            lab.lab.service("daemon", "stop")
            logs = [str(kernel_log(node)) for node in lab.lab.spec.nodes[1:]]
            delays = [float(lab.run("python3", "-c", _DELAY, log, root=True)) for log in logs]
            lab.lab.service("watcher", "stop")
            lab.run("python3", "-c", _PADDING, f"/var/lib/gpus/{_NODE}.xml", root=True)
            tools, _ = _cost(lab, 0, "sh", "-c", _TOOLS)
            bare, _ = _cost(lab, 0, "python3", "-c", "pass")
            click.echo(f"Slurm {lab.version}, {lab.run('python3', '--version').strip()}")
            click.echo(
                f"  the watcher reports in {statistics.median(delays):.2f} s "
                f"(worst of {len(delays)}: {max(delays):.2f} s)"
            )
            for size in (0, 100):
                if size:  # without --report, every run reads all of it again
                    lab.run("python3", "-c", _FILLER, _LOG, str(size), root=True)
                    seconds, megabytes = _cost(lab, 1, *_CHECK)
                else:
                    seconds, megabytes = _cost(lab, 0, *_CHECK, "--report")
                click.echo(
                    f"  a check with {size} MB of new log: {seconds - tools:.3f} s of CPU beyond "
                    f"the tools, {(seconds - tools) / bare:.1f}x a bare Python start; "
                    f"{megabytes:.1f} MB"
                )


if __name__ == "__main__":
    options.run(main)
