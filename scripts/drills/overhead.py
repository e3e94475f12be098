"""scripts/overhead."""

from __future__ import annotations

import re

import click

from drills import options
from harness.cluster import Cluster, cluster
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import LabError

_PLUGIN = "/etc/slurm/job_submit.lua"
# Runs in slurmctld, on a real request. Each round first undoes what the last one changed.
_LUA_TIMER = """
local ours, rounds = slurm_job_submit, 20000
local function timed(plugin, job, ...)
  local extra, start = job.extra or "", os.clock()
  for _ = 1, rounds do
    job.extra, job.admin_comment = extra, ""
    if settings.sets_segment then job.segment_size = slurm.NO_VAL16 end
    plugin(job, ...)
  end
  return (os.clock() - start) / rounds * 1e6
end
local function trivial(job) job.comment = job.name return slurm.SUCCESS end
function slurm_job_submit(...)
  local baseline = timed(trivial, ...)
  slurm.log_user("timed %f %f", timed(ours, ...), baseline)
  return slurm.SUCCESS
end
"""
# In turn, so that drift hits all alike. The stand-in for sbatch leaves only the wrapper's own time.
_START_TIMER = """
import os, statistics, subprocess, time
os.makedirs("bin"); os.symlink("/bin/true", "bin/sbatch")
os.environ["PATH"] = os.path.abspath("bin") + ":" + os.environ["PATH"]
commands = [["python3", "-c", "pass"], ["sbatch"], ["nvl-sbatch", "/tmp/hinted.sh"]]
times = [[] for _ in commands]
for _ in range(200):
    for command, found in zip(commands, times):
        start = time.perf_counter()
        subprocess.run(command, check=True)
        found.append(time.perf_counter() - start)
print(*(statistics.median(found) * 1000 for found in times))
"""
_BODY = "echo 'a line of an ordinary job script'\n" * 100
_SCRIPTS = {
    "plain": "#!/bin/sh\n#SBATCH -N32\n" + _BODY,
    "hinted": "#!/bin/sh\n#SBATCH -N32 -J train\n#NVL --nvl-tp=2 --nvl-ep=32\n" + _BODY,
}


def _lua(lab: Cluster) -> list[str]:
    plugin = lab.read(_PLUGIN).rstrip().removesuffix("return slurm.SUCCESS")
    lab.write(_PLUGIN, plugin + _LUA_TIMER)
    lab.add_to_slurm_conf()
    lines = []
    for name in _SCRIPTS:
        done = lab.attempt("sbatch", "--parsable", "--hold", f"/tmp/{name}.sh")
        if "segment=16" not in lab.job(done.stdout.strip()).comment:
            raise LabError(f"the timed plugin did not do its work: {done.stderr}")
        ours, trivial = map(float, re.findall(r"timed (\S+) (\S+)", done.stderr)[0])
        lines.append(
            f"  job_submit.lua, {name} script: {ours:.1f} µs a job, "
            f"{ours / trivial:.1f}x a one-line plugin"
        )
    return lines


@click.command("overhead")
@options.releases
def main(releases: tuple[str, ...]) -> None:
    """Time job_submit.lua inside slurmctld, and nvl-sbatch against a bare Python start."""
    for release in releases:
        with cluster(Spec(3, release)) as lab:
            lab.lab.service("daemon", "stop")
            lab.lab.service("watcher", "stop")
            for name, text in _SCRIPTS.items():
                lab.write(f"/tmp/{name}.sh", text)
            bare, real, wrapped = map(float, lab.run("python3", "-c", _START_TIMER).split())
            click.echo(f"Slurm {lab.version}, {lab.run('python3', '--version').strip()}")
            added = wrapped - real
            click.echo(f"  nvl-sbatch adds {added:.1f} ms, {added / bare:.2f}x a bare Python start")
            click.echo("\n".join(_lua(lab)))


if __name__ == "__main__":
    options.run(main)
