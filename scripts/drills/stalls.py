"""scripts/benchmark silence and stalls: from a fault that nothing reports to running again."""

from __future__ import annotations

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import click

from drills import options
from harness import pytorch
from harness.cluster import TRAINING, Cluster, cluster, wait
from harness.pytorch import logged_steps
from slurm_nvl.lab.layout import Spec

_OUTLIVES_A_NODE = "#!/bin/bash\nsrun --no-kill sleep infinity\n"
_NODES, _STALL, _LIMIT = 3, 5, 240
_DDP = f"""#!/bin/bash
export OUT=$SLURM_JOB_NAME MASTER_ADDR=$SLURMD_NODENAME
export MASTER_PORT=$((20000 + 2 * SLURM_JOB_ID + ${{SLURM_RESTART_COUNT:-0}}))
mkdir -p "$OUT"; [ -e "$OUT/launched" ] || date +%s.%N >"$OUT/launched"
srun sh -c 'RANK=$SLURM_PROCID WORLD_SIZE={_NODES} exec python train.py "$OUT"'
"""


def _dead_node(lab: Cluster, how: str, rank: int, step_fails: bool) -> float:
    job = lab.start("-N32", script=TRAINING if step_fails else _OUTLIVES_A_NODE)
    lab.wait_for_age(job, 3)
    victim = sorted(lab.job(job).nodes)[rank]
    began = time.time()
    lab.lab.fail(victim, how)
    if step_fails:  # as the other ranks do once they miss it
        lab.attempt("scancel", "--ctld", "--batch", "--signal=USR1", job)
    lab.wait_running(job, restarts=1, limit=400)
    seconds = time.time() - began
    lab.wait_for_tasks(job, restarts=1)
    lab.run("scancel", job)
    lab.lab.repair(victim)
    lab.wait_state(job, "CANCELLED")
    return seconds


def _silence_on(release: str, runs: int) -> list[str]:
    cases = {
        "a crash, and the script fails": ("crash", 4, True, runs),
        "a crash, and the job only hangs": ("crash", 4, False, runs),
        "a crash of the script's node": ("crash", 0, False, 1),
        "a freeze": ("hang", 4, False, 1),
    }
    said = []
    with cluster(Spec(2, release, site="production")) as lab:
        for name, (how, rank, step_fails, count) in cases.items():
            times = [_dead_node(lab, how, rank, step_fails) for _ in range(count)]
            median = statistics.median(times)
            said.append(
                f"Slurm {release}, {name}: {median:.1f} s (worst {max(times):.1f}), "
                f"{median / 300:.2f}x SlurmdTimeout"
            )
        job = lab.start("-N32")
        lab.wait_for_age(job, 3)
        lab.lab.blip(sorted(lab.job(job).nodes)[4:5], 10)
        lab.wait_for_age(job, 45)
        view = lab.job(job)
        said.append(f"Slurm {release}, a 10 s blip: {view.state}, {view.restarts} restarts")
    return said


@click.command("silence")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
def silence(releases: tuple[str, ...], runs: int) -> None:
    """From a node's death to its 32-node job RUNNING again, with SlurmdTimeout=300."""
    with ThreadPoolExecutor() as pool:  # side by side, as they mostly wait
        for said in pool.map(lambda release: _silence_on(release, runs), releases):
            click.echo("\n".join(said))


def _stall(lab: Cluster, name: str, rank: int | None) -> tuple[float, float, bool]:
    """A cold start; from the stall to training again; and whether the right node, or none, left."""
    flags = (f"--nvl-stall={_STALL}s", "--nvl-progress=^step", "-J", name, f"-N{_NODES}")
    job = lab.submit(*flags, script=_DDP, using="nvl-sbatch")

    def logged(more_than: int) -> bool:
        time.sleep(0.3)
        return len(logged_steps(lab, name)) > more_than

    wait("training", lambda: logged(45), _LIMIT)
    before = lab.job(job).nodes
    victims = [] if rank is None else [sorted(before)[rank]]
    at = time.time()
    if victims:
        lab.lab.fail(victims[0], "stall")
    else:
        lab.run("touch", f"{name}/deadlock")
    lab.wait_running(job, restarts=1, limit=_LIMIT)
    count = sum(step.process_began < at for step in logged_steps(lab, name))
    wait("training again", lambda: logged(count), _LIMIT)
    steps, left = logged_steps(lab, name), before - lab.job(job).nodes
    named = lab.run("sh", "-c", f"cat slurm-{job}.stall-*.txt").splitlines()[1].split()[0]
    lab.run("scancel", job)
    lab.wait_state(job, "CANCELLED")
    cold_start = steps[0].at - float(lab.run("cat", f"{name}/launched"))
    return (
        cold_start,
        steps[count].at - at,
        sorted(left) == victims and [named] == (victims or ["No"]),
    )


@click.command("stalls")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=20, show_default=True)
def stalls(releases: tuple[str, ...], runs: int) -> None:
    """From a frozen rank, or a deadlock of all, to the next step of DDP training on the CPU."""
    for release in releases:
        with cluster(Spec(1, release, site="production")) as lab:
            pytorch.install(lab)
            kinds = {
                "one rank frozen": [_stall(lab, f"frozen{n}", n % _NODES) for n in range(runs)],
                "all deadlocked": [_stall(lab, f"alike{n}", None) for n in range(1 + runs // 7)],
            }
        for kind, results in kinds.items():
            cold, again = (statistics.median(each[at] for each in results) for at in (0, 1))
            extra = [seconds - _STALL - start for start, seconds, _ in results]
            click.echo(
                f"Slurm {release}, {kind}: training again after {again:.1f} s, {again / cold:.1f}x "
                f"a cold start of {cold:.1f} s; {statistics.median(extra):.1f} s (worst "
                f"{max(extra):.1f}) more than that and the stall time; named rightly in "
                f"{sum(right for *_, right in results)} of {len(results)}"
            )
