"""scripts/demo."""

from __future__ import annotations

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console

from drills import options
from drills.picture import LEGEND, picture
from harness import lockstep
from harness.cluster import Cluster, by_rack, cluster, wait
from harness.story import Outcome, Story
from slurm_nvl.cli.common import FILE, progress
from slurm_nvl.files.text import write_text
from slurm_nvl.lab.layout import RUNTIMES, Spec
from slurm_nvl.lab.roots import SUITES, ensure_root

_RUNTIMES = [name for name in RUNTIMES if name != "vm"]  # three racks are too many to emulate
_out = Console(markup=False, highlight=False, record=True)


def _step(heading: str, lab: Cluster, letters: dict[str, str]) -> None:
    _out.print(heading, style="bold")
    _out.print(picture(lab, letters))


def _split(nodes: set[str]) -> str:
    return " + ".join(f"{count} in {rack}" for rack, count in by_rack(nodes).items())


def _ours(spec: Spec, stock_started: threading.Event) -> Outcome:
    with cluster(spec, lambda line: click.echo(line, err=True)) as lab:
        stock_started.wait(60)
        _out.print(f"\n{LEGEND}\n")
        _step(f"1. Three racks on Slurm {lab.version}", lab, {})
        story = Story(lab)
        letters = {story.job: "T"}
        wait("its spares", lab.spares)
        _step(f"2. sbatch -N32 lands as {_split(story.nodes)}, with a spare in each", lab, letters)
        story.add_rival()
        letters[story.rival] = "R"
        _step("3. A second 32-node job waits for those racks", lab, letters)

        def drained(victim: str) -> None:
            wait("the drain", lab.drained)
            _step(f"4. A GPU of {victim} falls off the bus, and the node is drained", lab, letters)

        outcome = story.fail(meanwhile=drained)
        lab.wait_no_fence()
        heading = f"5. {outcome.seconds:.1f} s after the fault, job {story.job} runs again as "
        _step(heading + _split(outcome.after), lab, letters)
        lab.run("scancel", story.rival, story.job)
        _second_act(lab)
        return outcome


def _second_act(lab: Cluster) -> None:
    lockstep.install(lab)
    flags = ("-N4", "--nvl-stall=5s", "--nvl-progress=^step [0-9]+")
    job = lab.submit(*flags, script=lockstep.PLAIN, using="nvl-sbatch")
    victim = sorted(lockstep.watched(lab, job).nodes)[2]
    lab.lab.fail(victim, "stall")
    frozen, letters = time.time(), {job: "T"}
    _step(f"6. A job with --nvl-stall=5s hangs on {victim}, which seems healthy", lab, letters)
    left = victim not in lockstep.under_way(lab, job, restarts=1, step=1).nodes
    heading = (
        f"7. {time.time() - frozen:.1f} s later it works again, {'without' if left else 'on'} "
    )
    lab.wait_no_fence()
    _step(heading + victim, lab, letters)
    _out.print("    " + lab.run("sh", "-c", f"sed -n 2p slurm-{job}.stall-*.txt"))


def _stock(spec: Spec, started: threading.Event, stop: threading.Event) -> Outcome:
    """Runs beside ours, since it spends two minutes waiting."""
    try:
        with cluster(replace(spec, stock=True), stop=stop) as lab:
            story = Story(lab)
            story.add_rival()
            return story.fail(meanwhile=lambda _: started.set())
    finally:
        started.set()


def _verdict(name: str, outcome: Outcome) -> None:
    racks = "kept its racks" if outcome.kept_racks else "lost its racks"
    rival = "the rival took them" if outcome.rival_ran else "the rival still waits"
    _out.print(f"{name:12} back after {outcome.seconds:5.1f} s; {racks}; {rival}")


@click.command("demo")
@click.option("--slurm", type=click.Choice(list(SUITES)), default=Spec.release, show_default=True)
@click.option("--compare", is_flag=True, help="Also run the story on stock Slurm.")
@click.option("--runtime", type=click.Choice(_RUNTIMES), default=Spec.runtime, show_default=True)
@click.option("--picture", "svg", type=FILE, help="Also save the output as SVG.")
def main(slurm: str, compare: bool, runtime: str, svg: Path | None) -> None:
    """Boot three racks of real Slurm, break a node, hang a job, and watch both jobs come back."""
    spec = Spec(3, slurm, runtime=runtime)
    if runtime != "docker":
        with progress() as show:
            ensure_root(slurm, show)
    started, stop = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            stock = pool.submit(_stock, spec, started, stop) if compare else None
            if not stock:
                started.set()
            ours = _ours(spec, started)
            if stock:
                with progress() as show:
                    show("Waiting for stock Slurm, whose node was set down before ours failed")
                    _verdict("stock Slurm", stock.result())
        finally:
            stop.set()
    _verdict("slurm-nvl", ours)
    if svg:
        _out.width = 80
        drawing = _out.export_svg(title="scripts/demo")
        write_text(svg, re.sub(r" *@font-face \{.*?}\n", "", drawing, flags=re.S))  # from the web
    sys.exit(0 if ours.kept_racks else 1)


if __name__ == "__main__":
    options.run(main)
