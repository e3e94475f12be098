"""scripts/benchmark kept-faults: jobs with a kept folder, and seeded fault after fault."""

from __future__ import annotations

import random
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from harness.kept import KeptJob, kept_folders, on_node
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec

_NODES, _SAVE_EVERY, _BYTES = 4, 15, 2**21
_INTERVAL = 2  # seconds between saves, roughly
_JOBS = {"a requeue": ("srun", 0), "an unchanged script": ("srun", 1), "nvl-srun": ("nvl-srun", 1)}
_XID, _AT_ONCE = "an Xid", "an Xid as the job starts"
_CRASH, _SAVING, _COPYING = "a crash", "a crash during a save", "a crash during a copy"
_HOST, _POISON = "a crash of the first node", "a poisoned checkpoint"
_SHARES = {_XID: 5, _AT_ONCE: 1, _CRASH: 1, _SAVING: 1.5, _COPYING: 1.5}
_SLOW_LINK = "tc qdisc add dev eth0 root tbf rate 16mbit burst 32k latency 400ms"


def _plan(faults: int, chance: random.Random) -> list[str]:
    kinds = [_HOST, _POISON, *chance.choices(list(_SHARES), list(_SHARES.values()), k=faults)]
    return [_XID, *chance.sample(kinds[: faults - 1], faults - 1)]


class _Run:
    """One job's faults. `lost` gets the steps that each kind has lost."""

    def __init__(self, job: KeptJob, chance: random.Random, lost: dict[str, list[int]]) -> None:
        self._job, self._site, self._chance, self._lost = job, job.cluster, chance, lost
        self._start, self._has_saved = job.start(0), False
        self._broken: set[str] = set()

    def meet(self, kind: str) -> None:
        """Raise AssertionError if the job does not come back as it should."""
        job, before = self._job, self._start
        rank = 0 if kind == _HOST else self._chance.randrange(kind not in (_XID, _AT_ONCE), _NODES)
        if kind == _AT_ONCE and self._has_saved:
            self._has_saved = False
        else:
            job.wait_for_a_copy(before)
            time.sleep(self._chance.uniform(0, _INTERVAL))
            kind, self._has_saved = _XID if kind == _AT_ONCE else kind, True
        job.flag("poison", on=kind == _POISON)
        index = job.start_count()
        self._break(kind, rank)
        self._start = job.start(index, limit=180)
        assert self._start.from_kept, "the folders were empty"
        lost = job.last_step(before) - self._start.step
        assert lost <= 2 * _SAVE_EVERY, f"{lost} steps were lost"
        self._lost[kind].append(lost)
        self._broken.add(before.nodes[rank])
        self.repair(but=self._site.job(job.id).nodes)
        if kind == _POISON:
            job.restart()
            self._start, self._has_saved = job.start(index + 1), False
            assert not self._start.from_kept, "it was started from the poisoned files again"

    def repair(self, but: Collection[str] = ()) -> None:
        """Reboot the failed nodes. A job with standbys may still hold some."""
        for node in self._broken.difference(but):
            self._site.lab.repair(node)
        self._broken.intersection_update(but)

    def _break(self, kind: str, rank: int) -> None:
        job, site, node = self._job, self._site, self._start.nodes[rank]
        if kind == _SAVING:
            site.run("rm", "-f", f"{job.folder}/saving")
            job.flag(f"slow-{rank}")
            wait("a save to be half done", lambda: site.read(f"{job.folder}/saving"))
            job.flag(f"slow-{rank}", on=False)
        if kind == _COPYING:
            partner = job.record()["generations"][-1]["holders"][rank][-1]
            halves = f"find {self._start.path}/../blobs -name '*.{rank}.*' -size -{_BYTES}c"
            on_node(site, node, _SLOW_LINK)
            await_one = f"until {halves} | grep .; do sleep 0.02; done"
            on_node(site, partner, f'timeout 30 sh -c "{await_one}"')
        site.lab.fail(node, "xid" if kind in (_XID, _AT_ONCE, _POISON) else "crash")
        if kind == _COPYING:
            assert on_node(site, partner, halves), "the crash has missed the copy"


def _play(lab: Cluster, faults: int, seed: int, lost: dict[str, list[int]]) -> list[str]:
    chance, problems = random.Random(seed), []
    for number, (name, (srun, standby)) in enumerate(_JOBS.items()):
        job = KeptJob(
            lab,
            *["--nvl-stall=1h", *[f"--nvl-standby={standby}"] * standby],
            nodes=_NODES,
            srun=srun,
            save_every=_SAVE_EVERY,
            share_every=200,
            bytes=_BYTES,
            patience=3,
        )
        run, doing = _Run(job, chance, lost), ""
        try:
            for doing in _plan(len(range(number, faults, len(_JOBS))), chance):
                say(f"{lab.version}, {name}: {doing}")
                run.meet(doing)
            doing = "its end"
            job.finish()
            wait("the folders to go", lambda: not kept_folders(lab))
        except (AssertionError, TimeoutError) as error:
            said = f"{lab.output(job.id)[-2000:]}\n{job.record()}\n{lab.logs()}"
            problems.append(f"{name}, {doing}: {error}\n{said}")
            lab.run("scancel", job.id)
        run.repair()
    return problems


def _drill(faults: int, seed: int, release: str, stop: threading.Event) -> tuple[str, bool]:
    lost = defaultdict[str, list[int]](list)
    with cluster(Spec(1, release, site="production"), stop=stop) as lab:
        lab.configure(
            "guardrails: {drains_per_hour: 100000, drains_per_rack: 9, percent_drained: 100}\n"
            "stalls: {restart_gap: 0}"
        )
        lab.wait_for_roll_call()
        problems = _play(lab, faults, seed, lost)
    lines = [
        f"Slurm {lab.version}: {sum(map(len, lost.values()))} of {faults} faults ended well, with "
        f"a save every {_SAVE_EVERY} steps",
        *(
            f"  {kind}, {len(own)} times: {statistics.median(own):g} steps lost (worst {max(own)})"
            for kind, own in sorted(lost.items())
        ),
    ]
    return "\n".join([*lines, *problems]), bool(problems)


@click.command("kept-faults")
@options.releases
@click.option("--faults", type=click.IntRange(9), default=100, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
def main(releases: tuple[str, ...], faults: int, seed: int) -> None:
    """Check that each restart finds one whole save, and that each job's result is right."""
    results = options.side_by_side(partial(_drill, faults, seed), releases)
    click.echo("\n".join(text for text, _ in results))
    if any(has_problems for _, has_problems in results):
        sys.exit(1)
