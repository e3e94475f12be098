"""A lab, driven as its users would drive it.

Everything here is asked of Slurm's own commands, and none of it goes through slurm-nvl's client or
records, so a mistake of the product's cannot hide itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from ClusterShell.NodeSet import NodeSet

from slurm_nvl.lab.lab import Lab
from slurm_nvl.lab.layout import USER, WATCHER_READY_FILE, Spec, kernel_log
from slurm_nvl.model.errors import LabError

TRAINING = """#!/bin/bash
echo "run ${SLURM_RESTART_COUNT:-0}"
srun sleep infinity
"""
# Like a program that has GPUs to free, its tasks take a while to end.
SLOW_TO_END = """#!/bin/bash
srun sh -c 'trap "sleep 2; echo last words; exit" TERM; sleep infinity & wait'
"""

POLL = 0.05  # seconds, and so the grain of every time that a drill measures
# SlurmdTimeout for tests in which Slurm is to lose a node. With a frozen node, Slurm's rounds of
# pings come up to 14 s apart. If that is two thirds of this, it may set healthy nodes down too.
IMPATIENT_TIMEOUT = 27
# For tests in which a job dies before its fault. By default a young job is held for only 5 s, which
# a busy machine may take to enter the lab, log the fault and report it.
LONG_HOLD = "recovery: {fault_grace: 60}"

_DAEMON_LOG = "/var/log/slurm/daemon.out"
_HEARTBEAT = "/var/lib/slurm-nvl/heartbeat"
_Found = TypeVar("_Found")


def wait(what: str, condition: Callable[[], _Found | None], limit: float = 60) -> _Found:
    """The condition's first true value."""
    start = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - start
        if waited > limit:
            raise TimeoutError(f"waited {limit:g} s for {what}")
        time.sleep(POLL if waited < 5 else max(0.25, 3 * POLL))
    return found


def names(listed: str) -> set[str]:
    return set(NodeSet(listed)) if listed not in ("", "(null)") else set()


def by_rack(nodes: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(node[:3] for node in nodes).items()))


@dataclass(frozen=True)
class JobView:
    state: str
    nodes: set[str]
    restarts: int
    reservation: str
    reason: str
    comment: str


class Cluster:
    def __init__(self, lab: Lab, version: str, stop: threading.Event | None = None) -> None:
        self.lab, self.version, self._stop = lab, version, stop
        self.stock, self.slice = lab.spec.stock, lab.spec.shape.slice
        self._roll_calls = 0  # the first ones of earlier daemons

    def slices(self, count: int = 1) -> str:
        """The option that asks for so many slices: -N16 for one, on a rack of 18 nodes."""
        return f"-N{count * self.slice}"

    def rack(self, name: str) -> list[str]:
        """Its nodes in order. The last two are the first choice of spares."""
        return [node for node in self.lab.spec.nodes if node.startswith(name)]

    def run(self, *command: str, root: bool = False, stdin: str = "", user: str = USER) -> str:
        if self._stop and self._stop.is_set():
            raise LabError("the drill was stopped")
        return self.lab.run(*command, root=root, stdin=stdin, user=user)

    def attempt(
        self, *command: str, root: bool = False, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        line = self.lab.command(command, root)
        return subprocess.run(line, input=stdin, capture_output=True, text=True)

    def admin(self, *words: str) -> str:
        return self.run("scontrol", *words, root=True)

    def write(self, path: str, text: str, mode: str = "644") -> None:
        self.run("sh", "-c", 'cat >"$0" && chmod "$1" "$0"', path, mode, root=True, stdin=text)

    def read(self, path: str) -> str:
        return self.attempt("cat", path, root=True).stdout

    def configure(self, text: str) -> None:
        """Add settings to nvl.yaml, as an administrator would."""
        config, added = yaml.safe_load(self.read("/etc/slurm/nvl.yaml")), yaml.safe_load(text)
        for key, value in added.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        self.write("/etc/slurm/nvl.yaml", yaml.safe_dump(config))
        self.run("slurm-nvl", "init", "--inventory", "/etc/slurm/inventory.csv", root=True)
        self.restart_daemon()
        if "health" in added:
            ready = str(WATCHER_READY_FILE)
            self.lab.service("watcher", "stop")
            self.run("rm", "-f", ready, root=True)
            self.lab.service("watcher", "start")
            wait("the watcher", lambda: self.attempt("test", "-e", ready).returncode == 0)

    def wait_for_roll_call(self) -> None:
        """Wait until the present daemon has heard the nodes, as it misses no others."""

        def has_called() -> bool:
            return self.read(_DAEMON_LOG).count("nodes answer the roll call") > self._roll_calls

        wait("the daemon's first roll call", has_called)

    def restart_daemon(self) -> None:
        self.lab.service("daemon", "stop")
        self._roll_calls = self.read(_DAEMON_LOG).count("nodes answer the roll call")
        self.lab.service("daemon", "start")

    def report(self) -> dict[str, Any]:
        return dict(json.loads(self.run("slurm-nvl", "report", "--json", root=True)))

    def add_to_slurm_conf(self, *lines: str) -> None:
        path = str(self.lab.spec.slurm_dir / "slurm.conf")
        self.write(path, self.read(path) + "\n".join(lines))
        count = self._reconfigured()
        self.admin("reconfigure")
        total = len(self.lab.spec.nodes)
        wait("every slurmd to start anew", lambda: self._reconfigured() >= count + total)

    def stall_epilogs(self) -> Callable[[], object]:
        """Keep each job that ends COMPLETING, until the result is called."""
        script = "#!/bin/sh\nwhile [ -e /tmp/stall ]; do /bin/sleep 0.1; done\n"
        self.write("/etc/slurm/stall.sh", script, "755")
        self.add_to_slurm_conf("Epilog=/etc/slurm/stall.sh")
        self.write("/tmp/stall", "")
        return lambda: self.run("rm", "/tmp/stall", root=True)

    def _reconfigured(self) -> int:
        logs = "cat /var/log/slurm/r*.log | grep -c 'slurmd started on'"
        return int(self.run("sh", "-c", logs, root=True))

    def cron(self) -> subprocess.CompletedProcess[str]:
        """What a cron entry runs, as the user that runs it."""
        as_slurm = ("setpriv", "--reuid=slurm", "--regid=slurm", "--clear-groups", "env", "-C", "/")
        return self.attempt(*as_slurm, "slurm-nvl", "daemon", "--once", root=True)

    def submit(
        self, *options: str, script: str = TRAINING, using: str = "sbatch", user: str = USER
    ) -> str:
        """With whole nodes, as on the plain site, unless the options say how it shares them."""
        words = list(options)
        says = any(word.startswith(("--exclusive", "--mem", "-c")) for word in options)
        if self.lab.spec.production and not says:
            words = ["--exclusive"]
            for option in options:
                words += [":", "--exclusive"] if option == ":" else [option]
        return self.run(using, "--parsable", *words, stdin=script, user=user).strip()

    def start(
        self, *options: str, using: str = "sbatch", script: str = TRAINING, user: str = USER
    ) -> str:
        """Submit a training job, and wait until its tasks run."""
        job = self.submit(*options, using=using, script=script, user=user)
        self.wait_for_tasks(job)
        return job

    def field(self, job: str, name: str) -> str:
        """One of squeue's, with times in seconds since the epoch."""
        command = ("squeue", "-h", "-t", "all", f"--jobs={job}", f"--Format={name}:|")
        listed = self.run("env", "SLURM_TIME_FORMAT=%s", *command, root=True)
        return listed.splitlines()[0].removesuffix("|")

    def output(self, job: str) -> str:
        return self.read(f"/home/{USER}/slurm-{job}.out")

    def why(self, job: str) -> str:
        return " ".join(self.run("slurm-nvl", "why", job).split())

    def wait_for_rhythm(self, job: str) -> None:
        """Wait until `why` gives the job's pace. Its watchdog writes that down once a minute."""

        def is_known() -> bool:
            time.sleep(4)  # as each look starts Python
            return "shows progress every" in self.why(job)

        wait(f"the rhythm of job {job}", is_known, limit=180)

    def wait_for_tasks(self, job: str, restarts: int = 0, limit: float = 60) -> JobView:
        """Wait for the job to run, with a task on each of its nodes."""
        view = self.wait_running(job, restarts, limit)
        wait(f"the tasks of job {job}", lambda: view.nodes <= self.tasks())
        return view

    def wait_running(self, job: str, restarts: int = 0, limit: float = 60) -> JobView:
        def running() -> JobView | None:
            view = self.job(job)
            return view if view.state == "RUNNING" and view.restarts >= restarts else None

        return wait(f"job {job} to run after {restarts} restarts", running, limit)

    def wait_for_age(self, job: str, seconds: float) -> None:
        """The hooks spend less on a job that has only just started."""
        started = int(self.field(job, "StartTime"))
        wait(
            f"job {job} to have run for {seconds:g} s", lambda: time.time() > started + seconds + 1
        )

    def wait_state(self, job: str, state: str) -> None:
        wait(f"job {job} to be {state}", lambda: self.job(job).state == state)

    def wait_no_fence(self, limit: float = 60) -> None:
        wait("every fence to go", lambda: not self.fences(), limit)

    def crash_application(self, job: str) -> None:
        """The tasks die, as they do of a bug or of a GPU that has gone."""
        self.run("scancel", "--ctld", "--signal=USR1", job, root=True)

    def die_first(self, job: str) -> None:
        """Crash the application, and wait until the job's script has ended."""
        self.crash_application(job)
        self.wait_for_its_script_to_end(job)

    def wait_for_its_script_to_end(self, job: str) -> None:
        # Its path is its interpreter's first argument. The job's watchdog has it as a later one.
        script = rf"^\S+ \S+/job{int(self.field(job, 'JobID')):05}/slurm_script"
        wait("the script to end", lambda: self.attempt("pgrep", "-f", script).returncode == 1)

    def fail_after_the_script(self, job: str, node: str) -> None:
        """Log the node's Xid 3 s after the job's script has ended."""
        self.wait_for_its_script_to_end(job)
        time.sleep(3)  # the scenario itself, and no wait for anything
        self.lab.fail(node)

    def without_task_epilog(self) -> None:
        """As on a site that has not added that line. A job that fails is then FAILED at once."""
        self.write("/etc/slurm/nvl-task-epilog.sh", "#!/bin/sh\n", "755")  # spares a reconfigure
        self.run("sed", "-i", "/^TaskEpilog=/d", "/etc/slurm/slurm.conf", root=True)

    def jobs(self, *options: str) -> dict[str, JobView]:
        fields = "JobArrayID HetJobID HetJobOffset State NodeList RestartCnt Reservation Reason"
        columns = ",".join(f"{name}:|" for name in [*fields.split(), "admin_comment"])
        found = {}
        listed = self.run("squeue", "-hr", "-t", "all", "-O", columns, *options, root=True)
        for line in listed.splitlines():
            job, het, part, state, nodes, restarts, reservation, reason, note, _ = line.split("|")
            inside = "" if reservation == "(null)" else reservation
            view = JobView(state, names(nodes), int(restarts), inside, reason, note)
            found[f"{het}+{part}" if het.isdigit() else job] = view
        return found

    def job(self, job: str) -> JobView:
        options = [f"--jobs={job}"] if job.isdigit() else []
        return self.jobs(*options)[job]

    def tasks(self, command: str = "[a-z/]*sleep infinity") -> set[str]:
        """The nodes on which a task is really running. `command` is a pattern of its whole line."""
        script = """pgrep -fx "$0" | sed 's|.*|/proc/&/environ|' | """
        script += "xargs -r grep -hazs '^SLURMD_NODENAME='; true"
        return set(re.findall(r"=(\w+)", self.run("sh", "-c", script, command, root=True)))

    def process_id(self, node: str, recorded: str) -> str:
        """The lab's id for a job's process that has recorded its own: a node numbers them anew."""
        script = """for status in $(grep -lsP "^NSpid:.*\\t$1\\$" /proc/[0-9]*/status); do
            grep -qsxz "SLURMD_NODENAME=$0" "${status%status}environ" && echo "$status"
        done; true"""
        found = self.run("sh", "-c", script, node, str(int(recorded)), root=True)
        (pid,) = re.findall(r"/proc/(\d+)/", found)
        if int(pid) <= 1:
            raise LabError(f"{recorded} is no process of a job on {node}")
        return str(pid)

    def node_states(self) -> dict[str, set[str]]:
        lines = self.run("sinfo", "-hN", "-O", "NodeList:|,StateComplete:|").split()
        return {line.split("|")[0]: set(line.split("|")[1].split("+")) for line in lines}

    def drained(self) -> set[str]:
        return {node for node, states in self.node_states().items() if "drain" in states}

    def reason(self, node: str) -> str:
        in_each_partition = self.run("sinfo", "-hN", "-n", node, "-o", "%E")
        return in_each_partition.splitlines()[0]

    def xid_logged_at(self, node: str) -> float:
        """Return when the node's kernel log last changed."""
        return float(self.run("stat", "--format=%.3Y", str(kernel_log(node))))

    def reported(self, node: str) -> bool:
        return "nvl failed" in self.run("scontrol", "show", "node", node)

    def reservations(self) -> dict[str, set[str]]:
        text = self.admin("-o", "show", "reservation")
        found = re.findall(r"^ReservationName=(\S+) .*? Nodes=(\S*)", text, re.M)
        return {name: names(nodes) for name, nodes in found}

    def spares(self) -> set[str]:
        found = self.reservations()
        return found.get("nvl-spares", set()) | found.get("nvl-last-spares", set())

    def hold_all_spares(self) -> None:
        self.configure("spares: {hold: all}")
        wait("the spares", self.spares)

    def weights(self) -> set[int]:
        return set(map(int, self.run("sinfo", "-hN", "-o", "%w").split()))

    def wait_for_a_pass(self) -> None:
        """Wait for a pass of the daemon that begins after now."""
        beats = set[str]()

        def has_passed_twice() -> bool:
            beats.add(self.attempt("stat", "--format=%.3Y", _HEARTBEAT, root=True).stdout)
            return len(beats) > 2

        wait("two passes", has_passed_twice)

    def fences(self) -> dict[str, set[str]]:
        return {name: nodes for name, nodes in self.reservations().items() if "nvl-fence" in name}

    def mend_accounting(self) -> int:
        """Follow the runbook until slurmdbd has every record. Gives the number of jobs mended."""
        mended = set[tuple[str, str]]()

        def caught_up() -> bool:
            log = self.read("/var/log/slurm/slurmdbd.log")
            for job, submitted in set(re.findall(r"Duplicate entry '(\d+)-(\d+)'", log)) - mended:
                change = "UPDATE lab_job_table SET time_submit = time_submit - 1"
                change += f" WHERE id_job = {job} AND time_submit = {submitted}"
                self.run("mariadb", "slurm_acct_db", "-e", change, root=True)
                mended.add((job, submitted))
            return "DBD Agent queue size: 0" in self.run("sdiag", root=True)

        wait("the accounting to catch up", caught_up, limit=180)
        return len(mended)

    def logs(self) -> str:
        """The queue, the nodes and the ends of the logs, to print when a test fails."""
        script = "squeue -t all; sinfo; scontrol -o show reservation; cd /var/log/slurm; "
        script += "tail -n 40 daemon.out watcher.out slurmctld.log /var/lib/slurm-nvl/hook.log"
        with contextlib.suppress(LabError):
            return self.attempt("sh", "-c", script, root=True).stdout
        return ""


@contextlib.contextmanager
def cluster(
    spec: Spec,
    progress: Callable[[str], None] = lambda _: None,
    stop: threading.Event | None = None,
) -> Iterator[Cluster]:
    """A lab of its own for the length of a with block. `stop` ends its use by another thread."""
    lab = Lab(f"drill-{os.urandom(4).hex()}")
    with lab.running(spec, progress) as version:
        yield Cluster(lab, version, stop)
