"""scripts/benchmark."""

from __future__ import annotations

from typing import Any

import click

from drills import (
    backends,
    crash_time,
    defrag_cost,
    endurance,
    eviction,
    generation,
    guests,
    hangs,
    harm,
    health_cost,
    kept_cost,
    kept_faults,
    lemons,
    load,
    options,
    overhead,
    recovery_time,
    release,
    report_cost,
    rhythm,
    roll_cost,
    scale,
    service_time,
    stalls,
    swap_time,
    training,
    twin,
    upgrade_time,
)
from drills.simulator import fair, kept, policies, speed, standbys
from slurm_nvl.cli.common import FILE

_PARTS = {
    "recovery": recovery_time.main,
    "swap": swap_time.main,
    "crash": crash_time.main,
    "service": service_time.main,
    "training": training.main,
    "kept-faults": kept_faults.main,
    "kept-cost": kept_cost.main,
    "silence": stalls.silence,
    "stalls": stalls.stalls,
    "hangs": hangs.hangs,
    "watchdog": hangs.watchdog,
    "rhythm": rhythm.main,
    "roll": roll_cost.main,
    "upgrade": upgrade_time.main,
    "eviction": eviction.main,
    "harm": harm.main,
    "guests": guests.main,
    "twin": twin.main,
    "endurance": endurance.main,
    "release": release.main,
    "overhead": overhead.main,
    "health": health_cost.main,
    "generation": generation.main,
    "scale": scale.main,
    "load": load.main,
    "backends": backends.main,
    "defrag": defrag_cost.main,
    "simulator": speed,
    "policies": policies,
    "standbys": standbys,
    "kept-gain": kept,
    "fair": fair,
    "lemons": lemons.main,
    "report": report_cost.main,
}


@click.command("benchmark")
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@options.releases
@click.option("--runs", type=click.IntRange(1), help="[default: each part's own]")
@click.option(
    "--side-runs",
    type=click.IntRange(1, 10),
    help="For the lesser rows of recovery, and stock Slurm's of training.",
)
@click.option("--slurm-from", metavar="DIR", help="For backends: a Slurm that has pyslurm.")
@click.option("--trace", type=FILE, help="For lemons: the JSON of the InfiniteHBD trace.")
@click.option("--only", multiple=True, metavar="NAME", help="A wave of twin, or a way of training.")
@click.option("--crashes-only", is_flag=True, help="For training: leave out the Xids.")
@click.option("--faults", type=click.IntRange(1), help="For endurance and kept-faults.")
@click.option("--seed", type=click.IntRange(1), help="For twin, endurance, kept-faults and rhythm.")
@click.option("--log", type=click.File("w"), help="For twin: save the labs' logs here.")
@click.pass_context
def main(context: click.Context, /, parts: tuple[str, ...], **given: Any) -> None:
    """Reproduce docs/internals/measurements.md, or the named parts of it."""
    for name in parts or _PARTS:
        click.echo(f"== {name}")
        taken = {parameter.name for parameter in _PARTS[name].params}
        wanted = {key: value for key, value in given.items() if key in taken and value}
        for parameter in _PARTS[name].params:
            if parameter.name == "only" and "only" in wanted:  # each part has names of its own
                parameter.type_cast_value(context, wanted["only"])
        context.invoke(_PARTS[name], **wanted)


if __name__ == "__main__":
    options.run(main)
