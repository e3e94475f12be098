"""A job with a kept folder, which runs programs/saver.py, and what its own logs say of it."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from typing import Any, NamedTuple

from harness.cluster import Cluster, wait
from harness.pytorch import copy_programs
from slurm_nvl.lab.layout import USER, USER_HOME

SCRIPT = "#!/bin/bash\n{srun} --kill-on-bad-exit=1 python3 saver.py $SLURM_JOB_NAME\n"
_names = (f"kept{number}" for number in itertools.count())


class Start(NamedTuple):
    """One start of all ranks, which have all found the same step."""

    run: str  # "restarts.attempt"
    step: int
    nodes: list[str]  # by rank
    from_kept: bool
    at: float
    path: str


def state_after(rank: int, steps: int) -> str:
    """The state of a rank that has met no fault."""
    state = "0" * 64
    for step in range(1, steps + 1):
        state = hashlib.sha256(f"{state} {rank} {step}".encode()).hexdigest()
    return state


class KeptJob:
    def __init__(
        self,
        cluster: Cluster,
        *options: str,
        nodes: int,
        srun: str = "srun",
        under: str = "/dev/shm",
        script: str = SCRIPT,
        using: str = "nvl-sbatch",
        **settings: float,
    ) -> None:
        self.cluster, self.size, self._name = cluster, nodes, next(_names)
        self.folder, self._bytes = f"{USER_HOME}/{self._name}", settings.get("bytes", 2**17)
        if cluster.attempt("test", "-e", "saver.py").returncode:
            copy_programs(cluster)
        cluster.run("mkdir", "-p", f"{self._name}/meetings")
        cluster.write(f"{self.folder}/settings", json.dumps(settings))
        flags = [f"-N{nodes}", "-J", self._name, *options]
        flags += [f"--nvl-keep={under}"] if under else []
        self.id = cluster.submit(*flags, script=script.format(srun=srun), using=using)

    def start(self, index: int, limit: float = 90) -> Start:
        """Wait for the job's start of this number, from 0, and check what its ranks found."""
        rows = wait(f"start {index} of job {self.id}", lambda: self._starts()[index:], limit)[0]
        found = {(row["step"], tuple(row["files"].values())) for row in rows}
        assert len(found) == 1, f"the ranks found different files: {rows}"
        ((step, sizes),) = found
        assert sizes in ((), (self._bytes,)), f"a file is half-written or left over: {rows}"
        for row in rows:
            assert row["state"] == state_after(row["rank"], step), f"another's file: {row}"
        nodes, at = [row["node"] for row in rows], max(row["at"] for row in rows)
        return Start(rows[0]["run"], step, nodes, bool(sizes), at, rows[0]["path"])

    def start_count(self) -> int:
        return len(self._starts())

    def last_step(self, start: Start) -> int:
        rows = map(str.split, self.cluster.read(f"{self.folder}/steps").splitlines())
        return max((int(row[1]) for row in rows if row[0] == start.run), default=start.step)

    def record(self) -> dict[str, Any]:
        return _record(self.cluster, self.id)

    def wait_for_a_copy(self, start: Start, limit: float = 60) -> None:
        """Wait until a save of this run is on two nodes."""
        wait_for_a_copy(self.cluster, self.id, start.at, limit)

    def flag(self, name: str, on: bool = True) -> None:
        self.cluster.run(*(["touch"] if on else ["rm", "-f"]), f"{self.folder}/{name}")

    def restart(self, *options: str) -> None:
        """Ask as its owner, who is refused while the job still says that its last step failed."""
        command = ("slurm-nvl", "restart", self.id, *options)
        wait(f"a restart of job {self.id}", lambda: not self.cluster.attempt(*command).returncode)

    def finish(self) -> int:
        """Check that the job ends with the result of one that met no fault. Return its steps."""
        self.flag("finish")
        self.cluster.wait_state(self.id, "COMPLETED")
        results = [self.cluster.read(f"{self.folder}/result-{r}").split() for r in range(self.size)]
        steps = int(results[0][0])
        assert results == [[str(steps), state_after(rank, steps)] for rank in range(self.size)]
        return steps

    def _starts(self) -> list[list[dict[str, Any]]]:
        """The starts that every rank has made, each by rank."""
        runs: dict[str, dict[int, dict[str, Any]]] = {}
        for row in map(json.loads, self.cluster.read(f"{self.folder}/starts").splitlines()):
            runs.setdefault(row["run"], {})[row["rank"]] = row
        whole = (run for run in runs.values() if len(run) == self.size)
        return [[run[rank] for rank in sorted(run)] for run in whole]


def _record(cluster: Cluster, job: str) -> dict[str, Any]:
    return dict(json.loads(cluster.read(f"{USER_HOME}/.slurm-nvl-{job}.keep.json") or "{}"))


def wait_for_a_copy(cluster: Cluster, job: str, since: float, limit: float = 60) -> None:
    """Wait until a save that the job has made since then is on two nodes."""

    def is_copied() -> bool:
        generations = _record(cluster, job).get("generations", [])
        return any(each["safe"] and each["saved"] > since for each in generations)

    wait(f"a safe copy of job {job}", is_copied, limit)


def on_node(cluster: Cluster, node: str, script: str, user: str = "root") -> str:
    """Run a shell script that sees the node's own folders and network."""
    (pid,) = cluster.run("pgrep", "-fx", f"tini -- slurmd -D -N {node}", root=True).split()
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    return cluster.run("nsenter", "-t", pid, "-m", "-n", *as_user, "sh", "-c", script, root=True)


def kept_folders(cluster: Cluster) -> set[str]:
    """The nodes that have a kept folder in memory or in /scratch, or the registration of one."""
    script = """for pid in $(pgrep -f '^tini -- slurmd'); do
        root=/proc/$pid/root
        find $root/dev/shm $root/scratch $root/run/slurm-nvl/kept -mindepth 1 -user "$0" |
            grep -q . && cat /proc/$pid/cmdline
    done; true"""
    return set(re.findall(r"r\d+n\d+", cluster.run("sh", "-c", script, USER, root=True)))
