"""scripts/benchmark training: from a fault to the next step of real DDP training."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import click

from drills import kept_training, options
from harness import pytorch
from harness.cluster import IMPATIENT_TIMEOUT, Cluster, cluster, wait
from harness.pytorch import LoggedStep, logged_steps
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import LabError

_NODES = 2  # one for each core
_FAULT_AT = 30  # steps
_LIMIT = 240  # seconds
# A crashed node's peers only hang. So every way gets the time-out in which torchrun, at its
# quickest, gives an agent up.
_COLLECTIVE_TIMEOUT = 3  # seconds
_WAYS = ("swap", "script", "requeue", "kept", "stock", "torchrun", "ft")
_FT_RELEASE = "26.05"  # whose C library is new enough for NVIDIA's wheel

_HEAD = f"""#!/bin/bash
export OUT=$SLURM_JOB_NAME MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + SLURM_JOB_ID))
export COLLECTIVE_TIMEOUT={_COLLECTIVE_TIMEOUT}
mkdir -p "$OUT"; [ -e "$OUT/launched" ] || date +%s.%N >"$OUT/launched"
"""
_RANKS = (
    "--kill-on-bad-exit=1 sh -c 'MASTER_ADDR=${SLURM_NVL_FIRST_NODE:-$MASTER_ADDR} "
    f'RANK=$SLURM_PROCID WORLD_SIZE={_NODES} exec python train.py "$OUT"\''
)
# The spare agent joins last, and the first holds the rendezvous. Each notes its process id.
_AGENTS = f"""export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 PYTHONPATH=/opt/nvrx
srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c 'echo $$ >"$OUT/agent-$SLURMD_NODENAME"
[ $SLURM_PROCID -lt {_NODES} ] || until [ -e "$OUT/steps" ]; do sleep 0.1; done
exec "$@" --nnodes={_NODES} --nproc-per-node=1 --max-restarts=9 --monitor-interval=0.1 \\
  --rdzv-backend=c10d --rdzv-endpoint=$MASTER_ADDR:$MASTER_PORT --local-addr=$SLURMD_NODENAME \\
  --rdzv-conf=is_host=$((SLURM_PROCID == 0)),@CONF@ train.py "$OUT"' - """
_TORCHRUN = _AGENTS.replace(
    "@CONF@", "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
)
_FT_LAUNCHER = _AGENTS.replace(",@CONF@", "")


class _Way(NamedTuple):
    name: str
    launch: str
    flags: tuple[str, ...] = (f"-N{_NODES}",)
    agents: bool = False


class _Result(NamedTuple):
    seconds: float
    lost: int  # steps
    loss: str
    requeued: bool = False


_SWAP = _Way("slurm-nvl, a swap", f"nvl-srun {_RANKS}", (f"-N{_NODES}", "--nvl-standby=1"))
_SCRIPT = _SWAP._replace(name="slurm-nvl, a swap under plain srun", launch=f"srun {_RANKS}")
_REQUEUE = _Way("slurm-nvl, a requeue", f"srun {_RANKS}")
_WATCHED = "--nvl-stall=1h"  # which gives it at once the watchdog that any long job has
_WITH_A_SPARE = (f"-N{_NODES + 1}", "--no-kill")
_PEERS = {
    "torchrun": _Way("torchrun, a spare agent", f"{_TORCHRUN}torchrun", _WITH_A_SPARE, True),
    "ft": _Way(
        "ft_launcher, a spare agent",
        f"{_FT_LAUNCHER}python -m nvidia_resiliency_ext.fault_tolerance.launcher",
        _WITH_A_SPARE,
        True,
    ),
}
_names = (f"run{number}" for number in itertools.count())


def _submit(lab: Cluster, way: _Way) -> tuple[str, str]:
    name, using = next(_names), "sbatch" if lab.stock else "nvl-sbatch"
    return lab.submit("-J", name, *way.flags, script=_HEAD + way.launch, using=using), name


def _last_loss(lab: Cluster, name: str) -> str:
    def last() -> list[LoggedStep]:
        time.sleep(0.5)
        return [step for step in logged_steps(lab, name) if step.number == 80]

    return wait("the last step", last, _LIMIT)[0].loss


def _cold_start(lab: Cluster) -> _Result:
    """From srun's start, in a job that has its nodes, with no fault."""
    _, name = _submit(lab, _REQUEUE)
    lab.run("sh", "-c", f"mkdir -p {name}; touch {name}/no-fault")
    loss = _last_loss(lab, name)
    launched = float(lab.run("cat", f"{name}/launched"))
    return _Result(logged_steps(lab, name)[0].at - launched, 0, loss)


def _recover(lab: Cluster, way: _Way, fault: str) -> _Result:
    """An Xid kills the node's worker. The others get a perfect health check, which acts at once."""
    job, name = _submit(lab, way)

    def far_enough() -> bool:
        time.sleep(0.2)
        return len(logged_steps(lab, name)) >= _FAULT_AT

    wait("training", far_enough, _LIMIT)
    if way.agents:
        time.sleep(6)  # for the spare to be ready
    if len({step.process_began for step in logged_steps(lab, name)}) > 1:
        raise LabError(f"{way.name}: the training restarted before any fault")
    victim = sorted(lab.job(job).nodes)[1]
    if fault == "crash":
        at = time.time()
        lab.lab.fail(victim, "crash")
    else:
        files = [f"{name}/{kind}-{victim}" for kind in ("agent", "worker")[not way.agents :]]
        processes = [lab.process_id(victim, pid) for pid in lab.run("cat", *files).split()]
        xid = f"echo 'NVRM: Xid (PCI:0018:01:00): 79, a drill' >>/var/log/kernel/{victim}"
        script = f"date +%s.%N; {xid}; kill -KILL {' '.join(processes)}"
        if lab.stock and not way.agents:
            script = f"date +%s.%N; scontrol update NodeName={victim} State=DOWN Reason=Xid"
        at = float(lab.run("sh", "-c", script, root=True))
    try:
        loss = _last_loss(lab, name)
        requeued = bool(lab.job(job).restarts)
    except TimeoutError:
        say(lab.output(job)[-3000:])
        raise
    finally:
        lab.run("scancel", job)
        if fault == "crash":  # or it would slow every round of Slurm's pings from now on
            lab.lab.repair(victim)
    steps = logged_steps(lab, name)
    before = [step for step in steps if step.process_began < at]
    first = steps[len(before)]
    return _Result(first.at - at, before[-1].number - first.number + 1, loss, requeued)


def _report(lab: Cluster, way: _Way, floor: _Result, faults: Sequence[str], runs: int) -> None:
    for fault in faults:
        try:
            results = [_recover(lab, way, fault) for _ in range(runs)]
        except (LabError, TimeoutError) as error:  # the other ways are still measured
            click.echo(f"  {way.name}, {fault}: NO FIGURE: {error}")
            continue
        times = [result.seconds for result in results]
        seconds = statistics.median(times)
        same = "the same" if {result.loss for result in results} == {floor.loss} else "ANOTHER"
        click.echo(
            f"  {way.name}, {fault}: {seconds:.1f} s (worst {max(times):.1f}), "
            f"{seconds / floor.seconds:.2f}x the floor, "
            f"{statistics.median(result.lost for result in results):g} steps lost, {same} loss, "
            f"requeued in {sum(result.requeued for result in results)} of {runs}"
        )


def _stock_at_its_best(lab: Cluster, release: str) -> _Way:
    """With no delay at all where it has that, and else with the shortest that is safe."""
    if release == "24.11":
        lab.add_to_slurm_conf("AuthInfo=cred_expire=10")
        # Its srun may give up before Slurm misses the node, and the job would then be FAILED.
        launch = f"{_REQUEUE.launch} || scontrol requeue $SLURM_JOB_ID"
        return _Way("stock Slurm, cred_expire=10", launch)
    lab.add_to_slurm_conf("SlurmctldParameters=enable_expedited_requeue")
    return _Way("stock Slurm, expedited", _REQUEUE.launch, (*_REQUEUE.flags, "--requeue=expedite"))


@click.command("training")
@options.releases
@click.option("--runs", type=click.IntRange(1, 3), default=3, show_default=True)
@click.option("--side-runs", type=click.IntRange(1, 3), help="For stock Slurm. [default: --runs]")
@click.option("--only", type=click.Choice(_WAYS), multiple=True, help="Only this way.")
@click.option("--crashes-only", is_flag=True, help="Leave out the Xids.")
def main(
    releases: tuple[str, ...],
    runs: int,
    side_runs: int | None,
    only: tuple[str, ...],
    crashes_only: bool,
) -> None:
    """Seconds from a fault to the next step of DDP training on the CPU, beside the peers."""
    faults, ways = ["crash"] if crashes_only else ["Xid", "crash"], set(only or _WAYS)
    for release in releases:
        if "kept" in ways:
            kept_training.report(release, runs, crashes_only)
        if ways == {"kept"}:
            continue
        with cluster(Spec(1, release, site="production")) as lab:
            lab.configure("guardrails: {drains_per_rack: 18, percent_drained: 100}")
            pytorch.install(lab)
            floor = sorted(_cold_start(lab) for _ in range(runs))[runs // 2]
            click.echo(f"Slurm {release}: a cold start, the floor, takes {floor.seconds:.1f} s")
            for name, way in (("swap", _SWAP), ("script", _SCRIPT), ("requeue", _REQUEUE)):
                if name in ways:
                    _report(lab, way._replace(flags=(*way.flags, _WATCHED)), floor, faults, runs)
        if ways <= {"swap", "script", "requeue", "kept"}:
            continue
        spec = Spec(1, release, stock=True, site="production", slurmd_timeout=IMPATIENT_TIMEOUT)
        with cluster(spec) as lab:
            pytorch.install(lab)
            if "torchrun" in ways:
                _report(lab, _PEERS["torchrun"], floor, faults, runs)
            if "ft" in ways and release == _FT_RELEASE:
                pytorch.add_nvrx(lab)
                _report(lab, _PEERS["ft"], floor, faults, runs)
            if "stock" in ways:
                _report(lab, _stock_at_its_best(lab, release), floor, faults, side_runs or runs)
