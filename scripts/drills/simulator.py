"""scripts/benchmark simulator, and scripts/benchmark policies."""

from __future__ import annotations

import itertools
import os
import time
from dataclasses import replace
from typing import Any

import click

from drills import options
from slurm_nvl.model.racks import numbered_racks
from slurm_nvl.model.settings import Config, DefragSettings, Shape, SpareSettings
from slurm_nvl.model.spans import DAY, YEAR
from slurm_nvl.simulator.capacity import usable_by_size
from slurm_nvl.simulator.findings import Findings
from slurm_nvl.simulator.jobs import WORKLOADS, JobLog, Work
from slurm_nvl.simulator.policies import POLICIES, USUAL_MISHAPS, Assumptions, Mishaps
from slurm_nvl.simulator.replay import Replay
from slurm_nvl.simulator.study import Study, run_study

_LARGE = Study(numbered_racks(128, 18), YEAR)
_SMALL = Study(numbered_racks(32, 18), 60 * DAY, policies=["defrag"], seeds=range(1, 9))
_STOCK, _OUT = "stock-segments", (0.005, 0.02, 0.05)
_SHOWN = ("goodput_nodes", "wait_hours_2_8", "wait_hours_33_up", "recovered_in_place", "moves")


def _timed(policy: str, length: float) -> tuple[float, float]:
    start = time.perf_counter()
    study = replace(_LARGE, length=length, job_count=round(100_000 * length / YEAR))
    events = Replay(study.scenario(1), POLICIES[policy]).run()["events"]
    return time.perf_counter() - start, events or 0


@click.command("simulator")
def speed() -> None:
    """A year of 128 racks and 100,000 jobs under each policy, beside a quarter of that."""
    for policy in POLICIES:
        (short, few), (seconds, events) = _timed(policy, YEAR / 4), _timed(policy, YEAR)
        click.echo(
            f"{policy:13} {seconds:5.1f} s for {events:,.0f} events: {seconds / short:.2f}x the "
            f"time of a quarter, for {events / few:.2f}x its events"
        )


def _findings(study: Study, **changes: Any) -> Findings:
    return Findings(run_study(replace(study, **changes), os.cpu_count() or 1))


def _table(title: str, found: Findings, *metrics: str) -> None:
    click.echo(f"{title}: {', '.join(metrics)}")
    for name in found.figures:
        click.echo(f"  {name:13}" + "".join(f"{found.cell(name, m):>14}" for m in metrics))


def _against(title: str, base: Study, **variants: Study) -> None:
    """Differences seed by seed, which are far surer than the figures themselves."""
    studies = {"base": base, **variants}
    runs = {name: _findings(study).figures[study.policies[0]] for name, study in studies.items()}
    found = Findings(runs)
    click.echo(f"{title}: {', '.join(_SHOWN)}")
    click.echo(f"  {'base':13}" + "".join(f"{found.mean('base', m):>16.2f}" for m in _SHOWN))
    for name in variants:
        gaps = (found.difference(name, "base", metric) for metric in _SHOWN)
        click.echo(
            f"  {name:13}" + "".join(f"{gap.text('+.2f') if gap else '-':>16}" for gap in gaps)
        )


@click.command("standbys")
def standbys() -> None:
    """What one standby in each slice, or two, does to a full cluster."""
    names = ["recovery", "standby-1", "standby-2"]
    full = replace(_SMALL, workload="slices", load=1.2, policies=names, seeds=range(1, 5))
    for unavailable in (0.005, 0.02, 0.05):
        found = _findings(full, unavailable=unavailable)
        title = f"{unavailable:.1%} of nodes unavailable"
        _table(title, found, "goodput_nodes", "interruptions", "swaps")


@click.command("kept-gain")
def kept() -> None:
    """What a kept folder gains one job that fills a cluster, and saves there each minute."""
    for nodes, racks in ((496, 34), (1984, 132)):
        job = JobLog([Work(0, nodes, YEAR, group=16)], 0)
        study = Study(numbered_racks(racks, 18), 60 * DAY, job_log=job, seeds=range(1, 9))
        for minutes in (30, 60):
            plain = Assumptions(60 * minutes, mishaps=Mishaps(crash_share=0.2))
            runs = {
                name: _findings(study, assumed=assumed, policies=["default"]).figures["default"]
                for name, assumed in (("plain", plain), ("kept", replace(plain, keep_interval=60)))
            }
            found = Findings(runs)
            before, after = (found.mean(name, "goodput_nodes") / nodes for name in runs)
            gain = found.gain("kept", "plain")
            click.echo(
                f"{nodes:,} nodes on {racks} racks, a shared checkpoint every {minutes} minutes: "
                f"goodput {before:.1%}, and {after:.1%} with a kept folder, a gain of "
                f"{gain.text('+.2%') if gain else '-'}"
            )


@click.command("fair")
@options.releases
@click.option("--runs", type=click.IntRange(2), default=16, show_default=True, help="Seeds.")
def fair(releases: tuple[str, ...], runs: int) -> None:
    """The default against stock Slurm at its best, with crashes and hangs, where nobody opts in."""
    click.echo("gain in goodput; then large jobs' recoveries in place, and their minutes out")
    for release, workload, load, out in itertools.product(releases, WORKLOADS, (0.8, 1), _OUT):
        study = replace(
            _SMALL,
            length=30 * DAY,
            seeds=range(1, runs + 1),  # the policy was tuned on seeds from 101 on
            assumed=Assumptions(release=release, mishaps=USUAL_MISHAPS),
            workload=workload,
            load=load,
            unavailable=out,
            borrow_share=0,
            movable_share=0,
        )
        names = [_STOCK, "default", *["evicting"] * (out == 0.02 and workload != "slices")]
        figures = dict(_findings(study, policies=names).figures)
        for hold in ("none", "all") if (workload, load, out) == ("mixed", 1, 0.02) else ():
            config = Config(spares=SpareSettings(hold))
            figures[f"hold: {hold}"] = _findings(
                study, config=config, policies=["default"]
            ).figures["default"]
        found = Findings(figures)
        click.echo(f"Slurm {release}, {workload}, a load of {load}, {out:.1%} of nodes out")
        for name in figures:
            gain = found.gain(name, _STOCK)
            cells = [gain.text("+.2%") if gain and name != _STOCK else ""]
            cells += [
                found.cell(name, metric) for metric in ("large_in_place", "large_minutes_out")
            ]
            behind = "  behind" if gain and gain.clear and gain.mean < 0 else ""
            click.echo(f"  {name:15}" + "".join(f"{cell:>15}" for cell in cells) + behind)


@click.command("policies")
def policies() -> None:
    """What the simulator shows: the model's figures, each policy's gain, and the defaults."""
    saturated = replace(_LARGE, workload="slices", load=1.05)
    found = _findings(saturated, policies=["whole-racks", "slices"], seeds=range(1, 13))
    model = {size: round(128 * n) for size, n in usable_by_size(18, 0.02, (18, 16)).items()}
    _table(f"Jobs of one slice, where the model has {model}", found, "busy_nodes")
    found = _findings(
        saturated, length=60 * DAY, policies=["lending"], backlog=True, seeds=range(1, 4)
    )
    _table("With a backlog", found, "healthy_nodes", "busy_nodes", "backlog_nodes", "groups_cut")
    for load in (0.8, 1.0):
        found = _findings(_LARGE, length=30 * DAY, load=load, seeds=range(1, 4))
        _table(f"Mixed jobs at a load of {load}", found, *_SHOWN, "occupancy", "groups_cut")
    harmless = Assumptions(cut_loss=0)
    found = _findings(
        _LARGE, length=30 * DAY, load=1.0, seeds=range(1, 4), assumed=harmless,
        policies=["no-topology", "stock-blocks", "defrag"],
    )  # fmt: skip
    _table("The same, if a cut costs nothing", found, "goodput_nodes")

    lending = replace(_SMALL, policies=["lending"])

    def tuned(**settings: Any) -> Study:
        return replace(_SMALL, config=Config(defrag=DefragSettings(**settings)))

    _against(
        "On 32 racks, against no defragmentation",
        lending,
        first_fit=replace(lending, assumed=Assumptions(release="26.05")),
        **{f"payoff_{n}": tuned(payoff=n) for n in (1, 4, 16, 64)},
        **{f"hourly_{n}": tuned(moves_per_hour=n) for n in (8, 128)},
    )
    full = replace(_SMALL, load=1.0)
    spares = {f"spares_{n}": replace(full, config=Config(Shape(spares=n))) for n in (0, 1)}
    _against("On 32 racks at a load of 1, against 2 spares", full, **spares)
