"""scripts/benchmark rhythm: the watchdog's rules on synthetic jobs, healthy until they hang."""

from __future__ import annotations

import math
import statistics

import click

from harness.rhythms import LENGTH, WAYS, play, synthetic


@click.command("rhythm")
@click.option("--runs", type=click.IntRange(2), default=400, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True, help="The first.")
def main(runs: int, seed: int) -> None:
    """False restarts and warnings, and how soon the true ones come."""
    # The rules were tuned on seeds from 10,001 on.
    results = [
        [play(job, *way) for way in WAYS.values()]
        for job in map(synthetic, range(seed, seed + runs))
    ]
    click.echo(f"{runs} synthetic jobs of {LENGTH // 3600} h")
    for (name, (watch, by_site)), played in zip(
        WAYS.items(), zip(*results, strict=True), strict=True
    ):
        said = f"  {name}: {sum(each.restarts > 0 for each in played)} restarted falsely"
        said += f", {sum(each.warnings > 0 for each in played)} warned falsely"
        said += f", {sum(each.steps > 0 for each in played)} had a step of ours"
        said += f" (at most {max(each.steps for each in played)})"
        if not watch.restarts:
            said += f"; a hang is told after {_times([each.warned_after for each in played])}"
        if watch.restarts or by_site:
            said += f"; restarted after {_times([each.restarted_after for each in played])}"
        click.echo(said)


def _times(seconds: list[float]) -> str:
    found = sorted(filter(math.isfinite, seconds))
    late, never = sorted(seconds)[len(seconds) * 9 // 10], len(seconds) - len(found)
    median, worst = statistics.median(seconds), max(found, default=math.inf)
    return f"{median:.0f} s (nine in ten by {late:.0f}, worst {worst:.0f}, never in {never})"
