"""scripts/benchmark twin: one workload, with cuts and no fault, on stock Slurm and on ours."""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TextIO

import click

from drills import job_logs, options, twin_workload
from drills.outages import Outage, make_cut, plan_cut
from drills.twin_verdict import Fate, Finding, Kind, compare, void
from drills.twin_workload import ARRAY_TASKS, BYSTANDER, RACKS, WAVES, Job
from harness.cluster import Cluster, by_rack, cluster, names, wait
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec

# On 24.11 the site's EpilogSlurmctld leaves freed nodes idle until the next backfill, by chance
# and on either site. With one every second, a wait that is ours stands out.
_BOTH_SITES = ("SchedulerParameters=batch_sched_delay=1,bf_interval=1", "MinJobAge=86400")
_LOOK = 0.1  # seconds between looks at the queue
_WAVE_LIMIT = 150  # seconds from a wave's last planned end until its jobs must have left
_PING_LIMIT = 220  # seconds: two rounds of pings, under the default SlurmdTimeout
_ON_NODES = ("RUNNING", "COMPLETING", "CONFIGURING")
_QUEUE = ("squeue", "-hr", "-t", "all", "-O", "Name:|,ArrayTaskID:|,State:|,NodeList:|")
_LOGS = "cd /var/log/slurm; tail -vn +1 daemon.out *watcher*.out slurmctld.log /home/*/*/out*"


class _Site:
    """Plays the workload on one lab, and notes what its users would see."""

    def __init__(self, lab: Cluster) -> None:
        self._lab = lab
        self._jobs: dict[str, Job] = {}  # by the name of each log
        self._ids: dict[str, str] = {}
        self._cuts: list[Outage] = []
        self.fates: dict[str, Fate] = defaultdict(lambda: Fate(cuts=self._cuts))
        self.left_out: dict[str, str] = {}  # nodes that stayed out of service, with the reason
        self.logs = ""

    def play(self, waves: dict[str, list[Job]]) -> None:
        self._lab.add_to_slurm_conf(*_BOTH_SITES)
        job_logs.install(self._lab)
        with self._watching():
            self._submit(BYSTANDER)
            self._await_work(BYSTANDER)
            for name, jobs in waves.items():
                say(f"{self._lab.version} {'stock' if self._lab.stock else 'ours'}: {name}")
                self._play_wave(jobs)
            self._finish(BYSTANDER)
            self._await_ends([BYSTANDER])
        self._collect()

    def _play_wave(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if not job.late:
                self._submit(job)
        for job in jobs:
            if not job.waits:
                self._await_work(job)
        with ThreadPoolExecutor(2 * len(jobs)) as pool:
            due = [pool.submit(self._cut, job) for job in jobs]
            due += [pool.submit(self._finish, job) for job in jobs]
            due += [pool.submit(self._submit, job) for job in jobs if job.late]
        for each in due:
            each.result()
        self._await_ends(jobs)
        with contextlib.suppress(TimeoutError):
            wait("the nodes to return", lambda: not self._out_of_service(), limit=10)
        self.left_out |= {node: self._lab.reason(node) for node in self._out_of_service()}
        wait("Slurm's next ping", self._hears_every_node, limit=_PING_LIMIT)

    def _hears_every_node(self) -> bool:
        """On either site, Slurm starts no job on a node that was cut off until it has pinged it."""
        return not any("not_responding" in states for states in self._lab.node_states().values())

    def _out_of_service(self) -> list[str]:
        return [node for node, has in self._lab.node_states().items() if has & {"drain", "down"}]

    def _submit(self, job: Job) -> None:
        lab, folder = self._lab, f"/home/{job.user}/{job.name}"
        lab.run("mkdir", folder, user=job.user)
        script = job_logs.script(job.name, status=int(job.kind == "failing"), list_files=True)
        words = [f"-N{job.size}", "-J", job.name, f"--chdir={folder}", *job.options]
        for name in job.names:
            self.fates[name].eligible = time.time()
        self._jobs |= dict.fromkeys(job.names, job)
        if job.kind == "interactive":
            line = 'setsid salloc -Q --exclusive -p interactive "$@" </dev/null >"$0/out" 2>&1 &'
            lab.run("sh", "-c", line, folder, *words, "bash", "-c", script, user=job.user)
            return
        words += {
            "array": [f"--array=0-{ARRAY_TASKS - 1}", "--output=out_%a"],
            "no-requeue": ["--no-requeue", "--output=out"],
        }.get(job.kind, ["--output=out"])
        if job.after:
            link = job.after.replace(job.predecessor, self._ids[job.predecessor])
            words.append(f"--dependency={link}")
        self._ids[job.name] = lab.submit(*words, script=script, user=job.user)

    def _await_work(self, job: Job) -> None:
        def at_work(name: str) -> bool:
            return any(len(run.tasks) == job.size for run in job_logs.read(self._lab, name))

        for name in job.names:
            wait(f"job {name} to work", partial(at_work, name))

    def _cut(self, job: Job) -> None:
        if job.cut:
            tasks = job_logs.read(self._lab, job.names[0])[0].tasks
            (node,) = (task.node for task in tasks if task.rank == job.cut.rank)
            time.sleep(job.cut.at)
            self._cuts.append(cut := plan_cut(self._lab, job.cut.kind, node))
            make_cut(self._lab, cut, job.cut.seconds)

    def _finish(self, job: Job) -> None:
        time.sleep(job.ends)
        for name in job.names:
            job_logs.finish(self._lab, name)

    def _await_ends(self, jobs: Sequence[Job]) -> None:
        fates = [self.fates[name] for job in jobs for name in job.names]
        with contextlib.suppress(TimeoutError):  # the verdict names what is left
            wait("the jobs to end", lambda: all(f.ended_at < math.inf for f in fates), _WAVE_LIMIT)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            last = time.time()
            while not over.wait(_LOOK):
                last = self._look(last)

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield
            finally:
                over.set()
        watcher.result()

    def _look(self, last: float) -> float:
        """Note which jobs have ended, and which wait only because the spares are held."""
        listed, now = self._lab.attempt(*_QUEUE, root=True).stdout, time.time()
        free, waiting = set(self._lab.lab.spec.nodes), []
        for line in listed.splitlines():
            name, task, state, nodes, _ = line.split("|")
            name += f"_{task}" if task.isdigit() else ""
            fate = self.fates[name]
            free -= names(nodes) if state in _ON_NODES else set()
            fate.left_at = math.inf if state == "RUNNING" else min(fate.left_at, now)
            ended = state not in (*_ON_NODES, "PENDING") and not state.startswith("REQUEUE")
            fate.ended_at = min(fate.ended_at, now) if ended else math.inf
            if state == "PENDING" and not self._jobs[name].after:
                waiting.append(name)
        if waiting and not self._lab.stock:
            room, with_spares = (
                max(by_rack(nodes).values(), default=0)
                for nodes in (free - self._lab.spares(), free)
            )
            for name in waiting:
                if room < self._jobs[name].size <= with_spares:
                    self.fates[name].for_spares += now - last
        return now

    def _collect(self) -> None:
        lab = self._lab
        fields = "Name:|,ArrayTaskID:|,State:|,RestartCnt:|,exit_code:|"
        for line in lab.run(*_QUEUE[:-1], fields, root=True).splitlines():
            name, task, state, restarts, code, _ = line.split("|")
            fate = self.fates[f"{name}_{task}" if task.isdigit() else name]
            # Before 25.05 squeue gives a wait status.
            code = code if ":" in code else f"{int(code) >> 8}:{int(code) & 127}"
            fate.state, fate.restarts = f"{state} {code}", int(restarts)
        for name, job in self._jobs.items():
            fate, folder = self.fates[name], f"/home/{job.user}/{job.name}"
            fate.runs = job_logs.read(lab, name)
            fate.output = lab.read(f"{folder}/out{name.removeprefix(job.name)}")
            files = lab.run("ls", "-A", folder, root=True).split()
            files += [file for run in fate.runs for file in run.files]
            fate.files = {file for file in files if not file.startswith("out")}
            if job.after:
                before = (n for n, each in self._jobs.items() if each.name == job.predecessor)
                fate.eligible = max(self.fates[each].ended_at for each in before)
        logged = lab.attempt("sh", "-c", _LOGS, root=True).stdout
        self.logs = "\n".join([*map(str, self._cuts), logged])


def _play(waves: dict[str, list[Job]], spec: Spec, stop: threading.Event) -> _Site:
    with cluster(spec, stop=stop) as lab:
        site = _Site(lab)
        site.play(waves)
        return site


def _findings(jobs: Sequence[Job], ours: _Site, stock: _Site) -> Iterator[Finding]:
    for job in jobs:
        for name in job.names:
            yield from compare(job, name, ours.fates[name], stock.fates[name])
    for node, reason in ours.left_out.items():
        if not stock.left_out:
            yield Finding(Kind.NOT_ALLOWED, node, f"stayed out of service: {reason}")


def _print(release: str, jobs: Sequence[Job], findings: Sequence[Finding]) -> None:
    count, cuts = sum(len(job.names) for job in jobs), Counter(j.cut.kind for j in jobs if j.cut)
    kinds = ", ".join(f"{number} {kind}" for kind, number in sorted(cuts.items()))
    worse = len({finding.job for finding in findings})
    click.echo(f"Slurm {release}: {worse} of {count} jobs fared worse. The cuts: {kinds or 'none'}")
    for kind in Kind:
        found = [finding for finding in findings if finding.kind is kind]
        more = [finding.seconds for finding in found] or [0]
        figures = f", by {statistics.median(more):.2f} s (median), {max(more):.2f} s at worst"
        click.echo(f"  {kind.value}: {len(found)}{figures if any(more) else ''}")
        for finding in found if kind is not Kind.EXIT else ():
            click.echo(f"    {finding.job} {finding.what}")


@click.command("twin")
@options.releases
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--only", type=click.Choice(WAVES), multiple=True, help="Only this wave of jobs.")
@click.option("--log", type=click.File("w"), help="Save the labs' logs here.")
def main(releases: tuple[str, ...], seed: int, only: tuple[str, ...], log: TextIO | None) -> None:
    """List every way in which a job fares worse than on stock Slurm, with cuts and no fault.

    It exits with 1 if one is not of the four kinds that docs/internals/measurements.md owns up to.
    """
    waves = {
        name: jobs for name, jobs in twin_workload.waves(seed).items() if name in (only or WAVES)
    }
    jobs, failed = [BYSTANDER, *(job for each in waves.values() for job in each)], False
    for release in releases:
        specs = [Spec(RACKS, release, stock=stock, site="production") for stock in (False, True)]
        ours, stock = options.side_by_side(partial(_play, waves), specs)
        findings = list(_findings(jobs, ours, stock))
        _print(release, jobs, findings)
        for job in jobs:
            for name in (name for name in job.names if void(job, stock.fates[name])):
                ends = f"{stock.fates[name].state} there, and {ours.fates[name].state} with us"
                click.echo(f"  {name} did not run its course on stock Slurm: {ends}")
        failed |= any(finding.kind is Kind.NOT_ALLOWED for finding in findings)
        if log:
            log.write(f"== Slurm {release}, ours\n{ours.logs}== stock\n{stock.logs}")
    if failed:
        sys.exit(1)
