"""The options that capacity and simulate share, and the model that they describe."""

from __future__ import annotations

import csv
import io
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from slurm_nvl.cli import common
from slurm_nvl.files.text import write_text
from slurm_nvl.inventory import read_inventory
from slurm_nvl.model.errors import FileError, UsageError
from slurm_nvl.model.racks import Rack, numbered_racks
from slurm_nvl.model.settings import Config
from slurm_nvl.model.spans import read_span, span
from slurm_nvl.policy.segments import default_unit
from slurm_nvl.simulator import capacity, report
from slurm_nvl.simulator.faults import FaultLog
from slurm_nvl.simulator.jobs import JobLog
from slurm_nvl.simulator.read_faults import read_faults
from slurm_nvl.simulator.read_jobs import read_jobs
from slurm_nvl.topology.layout import largest_rack, remarks_on

_DEFAULT_RACKS, _MAX_RACKS = 128, 10_240


def share(text: str | float) -> float:
    """Parse an option that is a share, such as 0.02 or 2%."""
    number = str(text).strip()
    try:
        value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ValueError(f"{text!r} is not a share from 0 to 1: write 0.02 or 2%")
    return value


def time(text: str) -> float:
    """Parse an option that is a length of time, such as 20h, into seconds."""
    if not (seconds := read_span(text)):
        raise ValueError(f"{text!r} is zero: give a longer time")
    return seconds


def _say_notes(path: Path | None, notes: Iterable[str]) -> None:
    for note in notes:
        common.say(f"note: {path}: {note}")


_OPTIONS = [
    click.option(
        "--racks", type=click.IntRange(1, _MAX_RACKS), help=f"[default: {_DEFAULT_RACKS}]"
    ),
    click.option("--inventory", type=common.FILE, help="The racks, in place of --racks."),
    click.option(
        "--unavailable", type=share, help="The share of nodes that are out. [default: 2%]"
    ),
    click.option("--mtbf", type=time, help="A node's time between faults. [default: 490d]"),
    click.option("--mttr", type=time, help="The time to repair a node, such as 20h."),
    click.option(
        "--faults",
        type=common.FILE,
        help="Measure these from 'sacctmgr -P show event', journal.sqlite, or a CSV of faults.",
    ),
    click.option(
        "--fleet", type=click.IntRange(1, 10**7), help="The nodes that --faults covers, if others."
    ),
    click.option("--jobs", type=common.FILE, help="The site's jobs, as sacct prints them."),
    click.option(
        "--group-gpus",
        type=click.IntRange(1, 10**6),
        multiple=True,
        help="The GPUs of a group that a slice must hold whole; may be repeated. "
        f"[default: those of --jobs, else {capacity.DEFAULT_GROUP_GPUS}]",
    ),
    click.option("--report", "page", type=common.FILE, help="Also write a page of HTML."),
    click.option("--csv", "table", type=common.FILE, help="Also write the figures as CSV."),
    common.json_option,
    common.config_option,
]


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass
class Given:
    """The shared options' values."""

    config: Config
    racks: int | None
    inventory: Path | None
    unavailable: float | None
    mtbf: float | None
    mttr: float | None
    faults: Path | None
    fleet: int | None
    jobs: Path | None
    group_gpus: tuple[int, ...]
    page: Path | None
    table: Path | None
    as_json: bool

    def __post_init__(self) -> None:
        """Check the options now, so that a mistake is not found only after a long run."""
        rates = [value for value in (self.unavailable, self.mtbf, self.mttr) if value is not None]
        if len(rates) > (0 if self.faults else 2):
            raise UsageError("give --faults, or up to two of --unavailable, --mtbf and --mttr")
        if self.racks and self.inventory:
            raise UsageError("give --racks or --inventory, not both")
        inputs = [path.resolve() for path in (self.inventory, self.faults, self.jobs) if path]
        for path in filter(None, (self.page, self.table)):
            if path.resolve() in inputs or path.is_dir() or not path.parent.is_dir():
                raise FileError(path, "cannot write it: name a new file in a folder that exists")
        if self.page:
            report.load_plots()

    @cached_property
    def blocks(self) -> tuple[Rack, ...]:
        if not self.inventory:
            return numbered_racks(self.racks or _DEFAULT_RACKS, self.config.rack.nodes)
        settings = replace(self.config.topology, inventory=())
        found = read_inventory([self.inventory], largest_rack(self.config), settings)
        for remark in remarks_on(found):
            common.say(f"warning: {remark}")
        return tuple(rack for rack in found.racks if rack.nodes)

    @cached_property
    def fault_log(self) -> FaultLog | None:
        log = read_faults(self.faults) if self.faults else None
        if log and log.credit and not self.fleet:
            raise UsageError(
                "the InfiniteHBD trace lists only servers that failed: add --fleet 400"
            )
        _say_notes(self.faults, log.notes if log else ())
        return log

    @cached_property
    def job_log(self) -> JobLog | None:
        log = read_jobs(self.jobs, self.config) if self.jobs else None
        _say_notes(self.jobs, log.notes if log else ())
        return log

    @cached_property
    def model(self) -> capacity.Capacity:
        size, (unavailable, mtbf, source) = self.config.rack.nodes, self._rates()
        sizes = capacity.fitting_sizes(size, self._groups())
        return capacity.Capacity(len(self.blocks), size, unavailable, mtbf, sizes, source)

    def _rates(self) -> tuple[float, float, str]:
        if log := self.fault_log:
            fleet = self.fleet or sum(len(rack.nodes) for rack in self.blocks)
            seen = f"{len(log.outages):,} outages of {fleet:,} nodes in {span(log.length)}"
            if log.credit:
                seen += f", in {log.credit}"
            return *log.rates(fleet), f"measured: {seen}"
        share, mtbf, mttr = self.unavailable, self.mtbf or capacity.DEFAULT_MTBF, self.mttr
        if share is None and mttr:
            return mttr / (mtbf + mttr), mtbf, f"from repairs of {span(mttr)}"
        if share is None:
            return capacity.DEFAULT_UNAVAILABLE, mtbf, "the default, as SkyPilot reports of NVL72"
        if mttr:
            return share, mttr * (1 - share) / share if share else math.inf, "as given"
        return share, mtbf, "as given"

    def _groups(self) -> list[int]:
        """Return the sizes, in nodes, of the groups that must fit whole in a slice.

        From a job log, sizes are taken in order of the node-hours that used them. One is skipped if
        no slice that fits a rack could hold it as well as those already taken.
        """
        shape, gpus = self.config.rack, self.config.rack.gpus_per_node
        if self.group_gpus or not self.job_log:
            given = self.group_gpus or [math.gcd(capacity.DEFAULT_GROUP_GPUS, gpus * 2)]
            return [math.lcm(group, gpus) // gpus for group in given if shape.nodes > 1]
        weights = Counter[int]()
        for job in self.job_log.jobs:
            weights[job.group or default_unit(job.nodes, shape.nodes)] += int(
                job.nodes * job.runtime
            )
        kept: list[int] = []
        for group, _ in weights.most_common():
            if math.lcm(group, *kept) <= shape.nodes:
                kept.append(group)
        return kept

    def save(self, rows: list[dict[str, object]], *study: Any) -> None:
        if self.table:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
            write_text(self.table, text.getvalue())
        if self.page:
            write_text(self.page, report.page(self.model, *study))
        for path in filter(None, (self.table, self.page)):
            common.say(f"wrote {path}")
