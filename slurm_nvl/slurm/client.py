"""Slurm's commands, run without a shell and with a time limit."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from slurm_nvl.core.errors import HostlistError, SlurmError
from slurm_nvl.core.fence import Fence
from slurm_nvl.core.hostlist import expand, fold
from slurm_nvl.core.racks import Rack, Topology, cut_to
from slurm_nvl.core.settings import DaemonSettings
from slurm_nvl.core.snapshot import Job, Node, Reservations, Snapshot
from slurm_nvl.slurm import parse

OLDEST = (24, 11)

_Item = TypeVar("_Item")
# These would filter or reshape what the commands print, or send them to another cluster.
_DROPPED = re.compile(r"(SQUEUE|SINFO|SCONTROL|SCANCEL)_\w+|SLURM_(CLUSTERS|JSON|YAML|TOPO_LEN)")
_MOST_ASKED_SINGLY = 16
_NODE_NAME = ("--output=all", "--input=none", "/usr/bin/printenv", "SLURMD_NODENAME")


class Client:
    def __init__(self, timeout: float = DaemonSettings.command_timeout) -> None:
        self._timeout = timeout
        self._environment = {k: v for k, v in os.environ.items() if not _DROPPED.fullmatch(k)}
        self._environment["SLURM_TIME_FORMAT"] = "%s"
        self._all_nodes = parse.Table(parse.NODE_FIELDS, parse.node)
        self._all_jobs = parse.Table(parse.JOB_FIELDS, parse.job)

    def snapshot(self) -> Snapshot:
        """The whole cluster, in four calls.

        Reservations follow nodes: a hook fences a failed job before its nodes finish, so nodes that
        look free are never seen without their fence.
        """
        now = time.time()
        nodes, jobs = self.nodes(), self.jobs()
        reservations = self.reservations()
        return Snapshot(now, self.racks(nodes), nodes, jobs, reservations)

    def refreshed(self, old: Snapshot, fences: Collection[Fence]) -> Snapshot:
        """With these fences' nodes and jobs read anew, and all the others as they were."""
        now, names = time.time(), {node for fence in fences for node in fence.involved}
        nodes = {**old.nodes, **self.nodes(f"--nodes={fold(names)}")}
        asked = {fence.job for fence in fences}
        asked.update(job.id for name in names for job in old.occupants.get(name, ()))
        if len(asked) > _MOST_ASKED_SINGLY:
            return Snapshot(now, old.racks, nodes, self.jobs(), self.reservations())
        jobs = dict(old.jobs)
        for number in asked:  # one at a time, or squeue would fetch every job
            if job := self.job(number):
                jobs[number] = job
            else:
                jobs.pop(number, None)
        return Snapshot(now, old.racks, nodes, jobs, self.reservations())

    def racks(self, nodes: Collection[str]) -> tuple[Rack, ...]:
        """The blocks, cut to these nodes."""
        return cut_to(self.topology().blocks, nodes)

    def topology(self) -> Topology:
        with _reading("scontrol"):
            return parse.topology(self._run("scontrol", "show", "topology"))

    def launch_order(self) -> list[str]:
        """Inside a job: the node of each task that a plain srun starts, found by running one."""
        said = self._run("srun", "--overlap", "--label", "--job-name=nvl-verify", *_NODE_NAME)
        found = sorted((int(n), node) for n, node in re.findall(r"^ *(\d+): (\S+)$", said, re.M))
        if not found or [number for number, _ in found] != list(range(len(found))):
            raise SlurmError("not every task of srun answered: check the job's nodes")
        return [node for _, node in found]

    def node(self, name: str) -> Node:
        found = self.nodes(f"--nodes={name}").get(name)
        if found is None:
            raise SlurmError(f"Slurm has no node {name!r} in any partition: check its name")
        return found

    def job(self, job_id: str) -> Job | None:
        return self._asked_for(job_id).get(job_id)

    def find(self, name: str) -> Job | None:
        """By any name that a user has for it, such as 7_2 or 7+1."""
        found = self._asked_for(name)
        return found.get(name) or next(iter(found.values()), None)

    def _asked_for(self, name: str) -> dict[str, Job]:
        try:
            return self.jobs(f"--jobs={name}")
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return {}
            raise

    def step_nodes(self, job_id: int, step: int) -> tuple[str, ...]:
        """A step's nodes in the order of their ranks, or none if Slurm does not know the step."""
        listed = self._run("scontrol", "--oneliner", "show", "step", f"{job_id}.{step}")
        found = re.findall(r"^StepId=\S+ .*? NodeList=(\S+)", listed, re.M)
        with _reading("scontrol"):
            return expand(found[0]) if len(found) == 1 else ()

    def down_nodes(self) -> set[str]:
        found = self.nodes("--states=down")
        return {name for name, node in found.items() if "down" in node.states}

    def reservations(self) -> Reservations:
        with _reading("scontrol"):
            return parse.reservations(self._run("scontrol", "--oneliner", "show", "reservation"))

    def settings(self) -> dict[str, str]:
        """What the controller runs with. A key that is given several times has them all."""
        found: dict[str, list[str]] = {}
        listed = self._run("scontrol", "show", "config")
        for key, value in re.findall(r"^(\w+)(?:\[\d+])? *= (.*)", listed, re.M):
            found.setdefault(key, []).append(value.strip())
        return {key: " ".join(values) for key, values in found.items()}

    def setting(self, name: str) -> str:
        return self.settings().get(name, "")

    def weights(self) -> dict[str, str]:
        rows = self._read(parse.Table(("NodeList", "Weight"), lambda row: row), "sinfo", "--Node")
        return {row["NodeList"]: row["Weight"] for row in rows}

    def control(self, *words: str, **fields: object) -> None:
        """Change something: ``control("update", NodeName="n1", State="DRAIN")``."""
        self._run("scontrol", *words, *(f"{name}={value}" for name, value in fields.items()))

    def signal(self, job: str, name: str, script: bool) -> None:
        """To the batch script's own process, or else to the tasks of the job's steps."""
        self._run("scancel", f"--signal={name}", *["--batch"] * script, job)

    def nodes(self, *options: str) -> dict[str, Node]:
        table = parse.Table(parse.NODE_FIELDS, parse.node) if options else self._all_nodes
        return parse.by_name(self._read(table, "sinfo", "--Node", *options))

    def jobs(self, *options: str) -> dict[str, Job]:
        table = parse.Table(parse.JOB_FIELDS, parse.job) if options else self._all_jobs
        return parse.by_id(self._read(table, "squeue", "--array", "--states=all", *options))

    def _read(self, table: parse.Table[_Item], *command: str) -> list[_Item]:
        def run(columns: str) -> str:
            return self._run(*command, "--all", "--noheader", f"--Format={columns}")

        with _reading(command[0]):
            return table.read(run)

    def _run(self, *command: str) -> str:
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="surrogateescape",
                env=self._environment,
                timeout=self._timeout,
            )
        except subprocess.TimeoutExpired:
            problem = f"{command[0]} gave no answer in {self._timeout:g} s: is slurmctld up?"
            raise SlurmError(problem) from None
        except OSError as error:
            raise SlurmError(
                f"cannot run {command[0]} ({error.strerror}): put Slurm's commands on PATH"
            ) from None
        if done.returncode:
            said = " ".join((done.stderr or done.stdout).split())[:300]
            raise SlurmError(f"{command[0]} failed: {said or f'exit status {done.returncode}'}")
        return done.stdout


def installed_version() -> tuple[int, ...]:
    """Of the commands on this machine. It needs neither a controller nor a slurm.conf."""
    with tempfile.NamedTemporaryFile("w") as conf:
        print("ClusterName=none", "SlurmctldHost=localhost", sep="\n", file=conf, flush=True)
        client = Client()
        client._environment["SLURM_CONF"] = conf.name
        found = re.search(r"(\d+)\.(\d+)\.(\d+)", client._run("sinfo", "--version"))
    if not found:
        raise SlurmError("sinfo --version printed no version")
    return tuple(map(int, found.groups()))


def require_supported(version: tuple[int, ...]) -> None:
    if version < OLDEST:
        found = ".".join(map(str, version))
        raise SlurmError(f"slurm-nvl needs Slurm 24.11 or later, and this is {found}: upgrade it")


@contextlib.contextmanager
def _reading(command: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, HostlistError) as error:
        raise SlurmError(f"cannot read what {command} printed: {error}") from None
