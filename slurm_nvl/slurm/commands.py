"""The Backend that runs Slurm's commands, without a shell and with a time limit."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from slurm_nvl.model.errors import HostlistError, JobEnded, NoAnswer, SlurmError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.racks import Rack, Topology, cut_to
from slurm_nvl.model.settings import Config, DaemonSettings
from slurm_nvl.model.silence import Address
from slurm_nvl.model.snapshot import Job, Node, Reservations, Snapshot
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.slurm import output
from slurm_nvl.slurm.accounting_jam import MENDED_IN
from slurm_nvl.slurm.backend import EXTERN_STEP, Backend
from slurm_nvl.slurm.scontrol import Scontrol, error_for

OLDEST = (24, 11)

_Item = TypeVar("_Item")
# These would filter or reshape what the commands print, or send them to another cluster.
_DROPPED = re.compile(r"(SQUEUE|SINFO|SCONTROL|SCANCEL)_\w+|SLURM_(CLUSTERS|JSON|YAML|TOPO_LEN)")
# 'scontrol show topology' and 'scancel --ctld' say this, and exit with 0.
_FAILS_WITH_0 = re.compile(r"(slurm_load_topo error|Kill job error).*")
_MANAGER_ANSWERS = 1  # seconds. Its node may be dead, and a pass must not wait for that
_VERSION_LASTS = 600  # seconds, as the daemon may outlive an upgrade of Slurm
# From the first of these until before the second, Slurm cancels a heterogeneous job whose srun ends
# its step, which srun does at a requeue: _foreach_kill_hetjob_step drops the step's number.
_CANCELS_AT_A_REQUEUE = (25, 11, 0), (26, 5, 5)
_FIRST_FIT_SINCE = (26, 5)  # a one-node job then passes the block plugin by: see _get_one_res
_NODE_NAME = ("--output=all", "--input=none", "/usr/bin/printenv", "SLURMD_NODENAME")


class CommandBackend(Scontrol):
    def __init__(self, timeout: float = DaemonSettings.command_timeout, wake_port: int = 0) -> None:
        """With `wake_port`, the daemon is woken after each change."""
        self._timeout, self._wake_port = timeout, wake_port
        self._environment = {k: v for k, v in os.environ.items() if not _DROPPED.fullmatch(k)}
        self._environment["SLURM_TIME_FORMAT"] = "%s"
        # scontrol reads even "now" through local time, which repeats an hour when summer time ends.
        self._environment["TZ"] = "UTC0"
        self._blocks_name = ""  # of the topology that had the blocks when it was last read
        self._known_version: tuple[int, ...] = ()
        self._version_due = 0.0
        self._all_nodes = output.RecordReader(output.NODE_FIELDS, output.node)
        self._all_jobs = output.RecordReader(output.JOB_FIELDS, output.job)

    def snapshot(self) -> Snapshot:
        """Read the whole cluster in four calls, and one more for each job that may need a swap.

        Reservations follow nodes: a hook fences a failed job before its nodes finish, so nodes that
        look free are never seen without their fence.
        """
        now = time.time()
        nodes, jobs = self.nodes(), self.jobs()
        for job in [job for job in jobs.values() if job.marks.standby or job.het_leader]:
            job = jobs[job.id] = self._with_may_resize(job)
            if job.needs_steps(nodes):
                jobs[job.id] = replace(job, steps=self.steps(job))
            elif job.het_leader and job.on_nodes and not job.exited and self._cancels_at_a_requeue:
                jobs[job.id] = replace(job, requeue=False)
        reservations = self.reservations()
        # Most snapshots of a cluster that runs no large job, or none at all, need no version.
        matters = any(job.on_nodes and job.size > 1 for job in jobs.values())
        packs = not matters or self._version < _FIRST_FIT_SINCE
        return Snapshot(now, self.racks(nodes), nodes, jobs, reservations, packs_single_nodes=packs)

    def _with_may_resize(self, job: Job) -> Job:
        """Return the job, with `may_resize` false if it has standbys and a resize is unsafe.

        Slurm counts the resize of an array's task as that task's end, with exit code 9. Only
        snapshots get this, so that a job which asks about itself makes no second call.
        """
        if job.marks.standby and (job.array or self._version < MENDED_IN):
            return replace(job, may_resize=False)
        return job

    @property
    def _version(self) -> tuple[int, ...]:
        """The controller's version, which is read again after `_VERSION_LASTS`."""
        if time.monotonic() >= self._version_due:
            numbers = re.findall("[0-9]+", self.setting("SLURM_VERSION"))
            self._known_version = tuple(map(int, numbers[:3]))
            self._version_due = time.monotonic() + _VERSION_LASTS
        return self._known_version

    @property
    def _cancels_at_a_requeue(self) -> bool:
        first, mended = _CANCELS_AT_A_REQUEUE
        return first <= self._version < mended

    def racks(self, nodes: Collection[str]) -> tuple[Rack, ...]:
        return cut_to(self.topology().blocks, nodes)

    def topology(self) -> Topology:
        if (found := self._topology(self._blocks_name)).blocks:
            return found
        named = {name: self._topology(name) for name in {*self._partition_topologies().values()}}
        with_blocks = sorted(name for name, topology in named.items() if topology.blocks)
        if len(with_blocks) > 1:
            raise SlurmError(
                f"partitions use the block topologies {' and '.join(with_blocks)}: "
                "give the one with the racks 'cluster_default: true' in topology.yaml"
            )
        self._blocks_name = with_blocks[0] if with_blocks else ""
        return named.get(self._blocks_name, found)

    def blockless_partitions(self) -> set[str]:
        uses = self._partition_topologies()
        blockless = {name for name in {*uses.values()} if not self._topology(name).blocks}
        return {partition for partition, name in uses.items() if name in blockless}

    def _topology(self, name: str) -> Topology:
        """Return the topology of this name in topology.yaml, or for "" the cluster's default."""
        try:
            with _reading("scontrol"):
                return output.topology(self._run("scontrol", "show", "topology", *name.split()))
        except SlurmError:
            self._blocks_name = ""  # it may have been renamed
            raise

    def _partition_topologies(self) -> dict[str, str]:
        listed = self._run("scontrol", "--all", "--oneliner", "show", "partition")
        return dict(re.findall(r"^PartitionName=(\S+)(?:.* Topology=(\S+))?", listed, re.M))

    def launch_order(self) -> list[str]:
        """Return the node of each task, by running a step in which each prints its own."""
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
        found = self._asked_for(name)
        return found.get(name) or next(iter(found.values()), None)

    def _asked_for(self, name: str) -> dict[str, Job]:
        try:
            return self.jobs(f"--jobs={name}")
        except JobEnded:
            return {}

    def step_nodes(self, job_id: int, step: int) -> tuple[str, ...]:
        name = f"{job_id}.{'extern' if step == EXTERN_STEP else step}"
        try:
            listed = self._run("scontrol", "--oneliner", "show", "step", name)
        except SlurmError as error:
            if isinstance(error, JobEnded) or "not found" in str(error):
                return ()
            raise
        found = re.findall(r"^StepId=\S+ .*? NodeList=(\S+)", listed, re.M)
        with _reading("scontrol"):
            return expand(found[0]) if len(found) == 1 else ()

    def steps(self, job: Job) -> tuple[JobStep, ...]:
        reader = output.RecordReader(output.STEP_FIELDS, lambda row: row)
        try:
            rows = self._read(reader, "squeue", "--steps", f"--jobs={job.id}")
        except JobEnded:
            return ()
        with _reading("squeue"):
            return output.steps(rows, job) or self._steps_of_a_manager(job)

    def _steps_of_a_manager(self, job: Job) -> tuple[JobStep, ...]:
        """Return the steps that the job's first node keeps if it is their step manager."""
        with contextlib.suppress(SlurmError):
            asked = ("scontrol", "--oneliner", "show", "step", job.id)
            return output.shown_steps(self._attempt(*asked, limit=_MANAGER_ANSWERS).stdout, job)
        return ()

    def reservations(self) -> Reservations:
        with _reading("scontrol"):
            return output.reservations(self._run("scontrol", "--oneliner", "show", "reservation"))

    def settings(self) -> dict[str, str]:
        """Return the settings. A repeated key has all of its values, joined by spaces."""
        found: dict[str, list[str]] = {}
        listed = self._run("scontrol", "show", "config")
        for key, value in re.findall(r"^(\w+)(?:\[\d+])? *= (.*)", listed, re.M):
            found.setdefault(key, []).append(value.strip())
        return {key: " ".join(values) for key, values in found.items()}

    def setting(self, name: str) -> str:
        return self.settings().get(name, "")

    def addresses(self, node: str = "") -> dict[str, Address]:
        """Return where each slurmd listens, or only that of `node`."""
        reader = output.RecordReader(("NodeList", "NodeAddr", "Port"), lambda row: row)
        rows = self._read(reader, "sinfo", "--Node", *([f"--nodes={node}"] if node else []))
        with _reading("sinfo"):
            return {row["NodeList"]: Address(row["NodeAddr"], int(row["Port"])) for row in rows}

    def control(self, *words: str, **fields: object) -> None:
        self._run("scontrol", *words, *(f"{name}={value}" for name, value in fields.items()))
        if self._wake_port:
            from slurm_nvl.slurm.wake import wake_daemons  # most runs change nothing

            wake_daemons(self._wake_port)

    def signal(self, job: str, name: str, script: bool) -> None:
        # Without --ctld, scancel reads every job. And while an array has waiting tasks, it takes
        # a signal to a running one for refused, and sends it again and again.
        target = ["--batch", job] if script else [job]
        self._run("scancel", "--ctld", "--verbose", f"--signal={name}", *target)

    def kill_steps(self, job: Job, steps: Collection[int]) -> None:
        for number in steps:
            with contextlib.suppress(JobEnded):
                self.signal(f"{job.id}.{number}", "KILL", script=False)

    def end_steps(self, job: Job, steps: Collection[int]) -> None:
        self.kill_steps(job, steps)
        if job.batch:
            with contextlib.suppress(JobEnded):
                self._run("scancel", "--ctld", "--signal=URG", "--full", job.handle)

    def shrink(self, job: Job, without: Collection[str]) -> None:
        self.set_required_nodes(job, job.nodes.difference(without))
        # If the job has just been requeued, that update has tied it to those nodes instead.
        if (after := self.job(job.id)) and after.required and not job.required:
            self.set_required_nodes(job, ())

    def cancel(self, job: Job) -> None:
        self._run("scancel", "--ctld", job.handle)

    def submit_test(
        self, nodes: Collection[str], words: Sequence[str], options: Sequence[str]
    ) -> None:
        # A recovery waits for the test to end, so Slurm's SIGTERM is passed on as SIGKILL.
        script = f"trap 'kill -KILL $test' TERM; {shlex.join(words)} & test=$!; wait $test"
        where = (f"--nodelist={fold(nodes)}", f"--nodes={len(nodes)}", "--exclusive", "--mem=0")
        plain = ("--no-requeue", "--chdir=/", "--output=/dev/null")
        self._run("sbatch", *where, *plain, *options, f"--wrap={script}")

    def nodes(self, *options: str) -> dict[str, Node]:
        table = output.RecordReader(output.NODE_FIELDS, output.node) if options else self._all_nodes
        return output.by_name(self._read(table, "sinfo", "--Node", *options))

    def jobs(self, *options: str) -> dict[str, Job]:
        table = output.RecordReader(output.JOB_FIELDS, output.job) if options else self._all_jobs
        return output.by_id(self._read(table, "squeue", "--array", "--states=all", *options))

    def _read(self, table: output.RecordReader[_Item], *command: str) -> list[_Item]:
        def run(columns: str) -> str:
            return self._run(*command, "--all", "--noheader", f"--Format={columns}")

        with _reading(command[0]):
            return table.read(run)

    def _attempt(self, *command: str, limit: float = math.inf) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="surrogateescape",
                env=self._environment,
                timeout=min(self._timeout, limit),
            )
        except subprocess.TimeoutExpired:
            problem = f"{command[0]} gave no answer in {self._timeout:g} s: is slurmctld up?"
            raise NoAnswer(problem) from None
        except OSError as error:
            raise SlurmError(
                f"cannot run {command[0]} ({error.strerror}): put Slurm's commands on PATH"
            ) from None

    def _run(self, *command: str) -> str:
        done = self._attempt(*command)
        failure = _FAILS_WITH_0.search(done.stderr)
        if done.returncode or failure:
            said = " ".join((failure[0] if failure else done.stderr or done.stdout).split())[:300]
            raise error_for(f"{command[0]} failed: {said or f'exit status {done.returncode}'}")
        return done.stdout


def connect(config: Config) -> Backend:
    """Return a Backend for the cluster that this machine belongs to, without calling it yet."""
    return CommandBackend(config.daemon.command_timeout, config.daemon.wake_port)


def installed_version() -> tuple[int, ...]:
    """Return the version of this machine's Slurm commands. Needs no controller or slurm.conf."""
    with tempfile.NamedTemporaryFile("w") as conf:
        print("ClusterName=none", "SlurmctldHost=localhost", sep="\n", file=conf, flush=True)
        client = CommandBackend()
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
