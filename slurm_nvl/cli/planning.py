"""capacity and simulate."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.cli.planning_options import Given, share, shared_options, time
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.spans import DAY, read_span
from slurm_nvl.simulator import choices, report
from slurm_nvl.simulator.capacity import Capacity
from slurm_nvl.simulator.findings import TABLES
from slurm_nvl.simulator.jobs import WORKLOADS
from slurm_nvl.simulator.policies import (
    ALL_POLICIES,
    RELEASES,
    USUAL_MISHAPS,
    USUAL_POLICIES,
    Assumptions,
)
from slurm_nvl.simulator.study import MAX_EVENTS, Study, run_study
from slurm_nvl.simulator.tally import Figures

_DEFAULT_DAYS = 30
_FEWEST_SEEDS = 3
_MISHAP_OPTIONS = (
    "crash_share",
    "failing_share",
    "hangs_per_fault",
    "stock_hang",
    "prolog_and_epilog",
)
_HEIGHT = 12
_CURVE_SYMBOLS = "#o+x*"


def _say(lines: Iterable[str], bullet: str = "") -> None:
    for line in lines:
        click.echo("\n".join(common.wrap(bullet + line, indent=" " * len(bullet))))


def _curves(model: Capacity) -> list[str]:
    (rates, curves), top = model.curves, model.racks * model.rack
    grid = [[" "] * len(rates) for _ in range(_HEIGHT + 1)]
    symbols = dict(zip(curves, _CURVE_SYMBOLS, strict=False))
    for size in reversed(curves):
        for column, nodes in enumerate(curves[size]):
            grid[_HEIGHT - round(_HEIGHT * nodes / top)][column] = symbols[size]
    labels = [
        f"{top * (1 - row / _HEIGHT):,.0f}" if row % 3 == 0 else "" for row in range(_HEIGHT + 1)
    ]
    legend = "  ".join(f"{size} {symbol}" for size, symbol in symbols.items())
    axis = ["-"] * len(rates)
    axis[round((len(rates) - 1) * model.unavailable / rates[-1])] = "^"
    return [
        f"usable nodes, in slices of {legend}",
        *(f"{label:>8} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)),
        f"{'':8} +{''.join(axis)}",
        f"{'':10}{'0%':10}{'unavailable (^ is this cluster)':^41}{rates[-1]:>10.0%}",
    ]


@click.command()
@shared_options
def capacity(**options: Any) -> None:
    """Work out the usable nodes for every slice size, and the best size."""
    given = Given(common.config(), **options)
    model = given.model
    if given.as_json:
        click.echo(json.dumps(model.record(), indent=2))
    else:
        table = picture.table(report.capacity_rows(model))
        click.echo("\n".join([*table, "", *_curves(model), ""]))
        _say([*report.capacity_facts(model), model.advice])
    given.save(model.rows())


@click.command()
@click.option(
    "--days",
    type=click.FloatRange(0.001, 3650),
    help=f"[default: the length of --jobs, else {_DEFAULT_DAYS}]",
)
@click.option(
    "--policy",
    "policies",
    type=click.Choice(list(ALL_POLICIES)),
    multiple=True,
    help="May be repeated. [default: all but those with standbys]",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    help="[default: as many as it takes to tell which policy is best, from 3 to --max-seeds]",
)
@click.option(
    "--max-seeds", type=click.IntRange(3, 1000), default=choices.MOST_SEEDS, show_default=True
)
@click.option("--recommend", is_flag=True, help="Also try other numbers of spares and standbys.")
@click.option("--seed", type=int, default=1, show_default=True, help="The first of them.")
@click.option(
    "--workload",
    type=click.Choice(WORKLOADS),
    default=Study.workload,
    show_default=True,
    help="Of synthetic jobs: 1 to 256 nodes, one slice each, or the first plus many short jobs.",
)
@click.option(
    "--load",
    type=click.FloatRange(0.001, 10),
    default=Study.load,
    show_default=True,
    help="Their demand, where 1 is every node.",
)
@click.option("--job-count", type=click.IntRange(1, MAX_EVENTS), help="How many share that demand.")
@click.option("--backlog", is_flag=True, help="Add one-node borrowers without end.")
@click.option("--borrow-share", type=share, default=Study.borrow_share, show_default=True)
@click.option("--movable-share", type=share, default=Study.movable_share, show_default=True)
@click.option("--spares", type=click.IntRange(0), help="In each rack. [default: rack.spares]")
@click.option("--checkpoint-interval", type=time, help="[default: defrag.checkpoint_interval]")
@click.option("--keep-interval", type=time, help="Between saves to a kept folder. [default: none]")
@click.option("--restart-time", type=time, help="[default: defrag.restart_time]")
@click.option("--swap-saves", type=read_span, help="How much of that a swap saves. [default: 60s]")
@click.option(
    "--cut-loss",
    type=share,
    help="The speed that a job loses if a group is cut across racks. "
    "[default: 43%, and the gain at 0 and 20% too]",
)
@click.option(
    "--crash-share",
    type=share,
    default=USUAL_MISHAPS.crash_share,
    show_default=True,
    help="Of faults: those that no health check reports.",
)
@click.option(
    "--failing-share",
    type=share,
    default=USUAL_MISHAPS.failing_share,
    show_default=True,
    help="Of jobs: those that fail by themselves.",
)
@click.option("--hangs-per-fault", type=share, help="[default: 1 for every 9]")
@click.option("--stock-hang", type=time, help="Until someone restarts a hung job. [default: 30m]")
@click.option(
    "--prolog-and-epilog", type=read_span, help="What they add to each start. [default: 1s]"
)
@click.option(
    "--slurm",
    type=click.Choice(RELEASES),
    default=Assumptions.release,
    show_default=True,
    help="Whose placement to model.",
)
@click.option("--workers", type=click.IntRange(1, 256), help="Processes. [default: one a core]")
@shared_options
def simulate(**options: Any) -> None:
    """Replay jobs and faults under several policies, with the daemon's own planners."""
    shared = {name: options.pop(name) for name in Given.__dataclass_fields__ if name in options}
    given = Given(common.config(), **shared)
    workers = options.pop("workers") or os.cpu_count() or 1
    most_seeds, recommends = options.pop("max_seeds"), options.pop("recommend")
    study = _study(given, **options)
    common.unwind_on_termination()

    def run(each: Study) -> dict[str, list[Figures]]:
        with common.percent(f"Replaying {len(each.policies) * len(each.seeds)} runs") as advance:
            return run_study(each, workers, advance)

    study, findings = choices.run_until_settled(study, options["seeds"] or most_seeds, run)
    sweeps = options["cut_loss"] is None and not options["policies"]
    gains = choices.gains_by_cut_loss(study, findings, run) if sweeps else {}
    choice = choices.recommend(study, run) if recommends else None
    inputs, assumptions = study.inputs_in_words(), study.assumptions_in_words()
    if given.as_json:
        record = {"inputs": inputs, "assumptions": assumptions, "seeds": list(study.seeds)}
        more = {
            "settled": findings.is_settled,
            "gains_by_cut_loss": [
                {"cut_loss": loss, "over": name, "mean": gain.mean, "margin_95": gain.margin}
                for loss, row in gains.items()
                for name, gain in row.items()
                if gain
            ],
            "recommended": choice and choice._asdict(),
        }
        click.echo(json.dumps(findings.record() | record | more, indent=2))
    else:
        _say([*inputs, f"Means of {len(study.seeds)} seeds, ± their 95% interval."])
        shown = {title: report.study_rows(findings, names) for title, names in TABLES.items()}
        for title, rows in (shown | report.comparisons(findings, gains)).items():
            click.echo("\n".join(["", title, *picture.table(rows)]))
        losses = findings.losses or ["nowhere that these seeds show clearly"]
        for title, lines in (("Assumptions", assumptions), ("Where slurm-nvl loses", losses)):
            click.echo(f"\n{title}")
            _say(lines, "- ")
        _say(["", *([choice.words] if choice else []), findings.advice])
    given.save(findings.rows(), findings, study.in_words(), gains)


def _study(
    given: Given,
    days: float | None,
    policies: tuple[str, ...],
    seeds: int | None,
    seed: int,
    spares: int | None,
    checkpoint_interval: float | None,
    keep_interval: float | None,
    restart_time: float | None,
    swap_saves: float | None,
    cut_loss: float | None,
    slurm: str,
    **rest: Any,
) -> Study:
    config, model = given.config, given.model
    shape = replace(config.rack, spares=config.rack.spares if spares is None else spares)
    if shape.slice < 1:
        raise UsageError(f"--spares {spares} leaves no node of {shape.nodes} for jobs: lower it")
    if model.unavailable == 1 or cut_loss == 1:
        raise UsageError("no job would ever end: keep --unavailable and --cut-loss under 100%")
    if math.isnan((days or 0) + rest["load"]):
        raise UsageError("--days and --load take numbers")
    interval = checkpoint_interval or max(config.defrag.checkpoint_interval, 1)
    restart = restart_time or config.defrag.restart_time
    defrag = replace(config.defrag, checkpoint_interval=interval, restart_time=restart)
    saves = Assumptions.swap_saves if swap_saves is None else swap_saves
    given_mishaps = {name: rest.pop(name) for name in _MISHAP_OPTIONS}
    mishaps = replace(USUAL_MISHAPS, **{k: v for k, v in given_mishaps.items() if v is not None})
    loss = Assumptions.cut_loss if cut_loss is None else cut_loss
    assumed = Assumptions(interval, restart, loss, release=slurm, swap_saves=saves, mishaps=mishaps)
    natural = given.job_log.length if given.job_log else _DEFAULT_DAYS * DAY
    return Study(
        given.blocks,
        days * DAY if days else natural,
        replace(config, rack=shape, defrag=defrag),
        replace(assumed, keep_interval=keep_interval or 0),
        [name for name in ALL_POLICIES if name in (policies or USUAL_POLICIES)],
        range(seed, seed + (seeds or _FEWEST_SEEDS)),
        job_log=given.job_log,
        fault_log=given.fault_log,
        fleet=given.fleet or 0,
        unavailable=model.unavailable,
        mtbf=model.mtbf,
        **rest,
    )
