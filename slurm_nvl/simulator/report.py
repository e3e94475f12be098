"""One self-contained page: no script, and nothing fetched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType

from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.racks import racks_of
from slurm_nvl.model.spans import span
from slurm_nvl.simulator.capacity import Capacity
from slurm_nvl.simulator.findings import TABLES, Estimate, Findings
from slurm_nvl.simulator.policies import ALL_POLICIES
from slurm_nvl.simulator.tally import METRICS

Rows = list[list[str]]
Gains = Mapping[float, Mapping[str, Estimate | None]]  # by cut penalty, and by stock policy


def load_plots() -> ModuleType:
    try:
        from slurm_nvl.simulator import plots
    except ImportError:
        raise NvlError("a report needs matplotlib: run pip install '.[plots]' in a clone") from None
    return plots


def capacity_rows(model: Capacity) -> Rows:
    total, rows = model.racks * model.rack, [["slice", "usable nodes", "of all", "suits the jobs"]]
    for size, nodes in reversed(model.usable.items()):
        if size == model.best:
            note = "best"
        elif size in model.sizes:
            note = "yes"
        else:
            note = ""
        rows.append([str(size), f"{nodes:,.0f}", f"{nodes / total:.1%}", note])
    return rows


def capacity_facts(model: Capacity) -> list[str]:
    rack, cluster = (span(model.between_interruptions(racks)) for racks in (1, model.racks))
    return [
        f"{racks_of(model.racks, model.rack)}, {model.unavailable:.2%} unavailable "
        f"({model.source}): {model.healthy:,.0f} healthy nodes.",
        f"Between interruptions: {span(model.mtbf)} for a node, {rack} for a rack, {cluster} for "
        "the cluster.",
        *(
            f"Above {s.unavailable:.2%}, slices of {s.above} beat {s.below}."
            for s in model.switches
        ),
    ]


def study_rows(findings: Findings, names: Sequence[str]) -> Rows:
    rows = [[policy, *(findings.cell(policy, n) for n in names)] for policy in findings.figures]
    return [["policy", *(METRICS[name].heading for name in names)], *rows]


def comparisons(findings: Findings, gains: Gains) -> dict[str, Rows]:
    """Return tables of gains, by title. Paired by seed, they are far surer than the figures."""

    def cell(gain: Estimate | None) -> str:
        return gain.text("+.1%") if gain else "-"

    best, *others = findings.ranked
    rows = [[name, cell(findings.gain(name, best))] for name in others]
    tables = (
        {f"Goodput against {best}, seed by seed": [["policy", "difference"], *rows]} if rows else {}
    )
    if gains:
        heading = ["over", *(f"a cut costs {loss:.0%}" for loss in gains)]
        rows = [[name, *(cell(row[name]) for row in gains.values())] for name in gains[min(gains)]]
        tables["The gain of slurm-nvl's best policy, seed by seed"] = [heading, *rows]
    return tables


def page(
    model: Capacity,
    findings: Findings | None = None,
    words: Sequence[str] = (),
    gains: Gains | None = None,
) -> str:
    """Render the page. The first three of `words` describe the study, the rest its assumptions."""
    import jinja2  # here, since the same commands mostly print to a terminal

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("slurm_nvl.simulator"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("report.html").render(
        model=model,
        facts=capacity_facts(model),
        capacity_rows=capacity_rows(model),
        findings=findings,
        description=words[:3],
        assumptions=words[3:],
        study_rows=study_rows,
        tables=TABLES,
        comparisons=comparisons(findings, gains or {}) if findings else {},
        policies=ALL_POLICIES,
        plots=load_plots(),
    )
