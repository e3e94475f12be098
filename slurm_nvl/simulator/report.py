"""One self-contained page: no script, and nothing fetched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from types import ModuleType

from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.spans import span
from slurm_nvl.simulator.capacity import Capacity
from slurm_nvl.simulator.findings import TABLES, Findings
from slurm_nvl.simulator.policies import POLICIES
from slurm_nvl.simulator.tally import METRICS

Rows = list[list[str]]

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 56rem;
  margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem } h3 { margin-bottom: .3rem }
.advice { background: #e8f3fa; border-left: 4px solid #0072b2; padding: .1rem 1rem }
.wide { overflow-x: auto } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd;
  white-space: nowrap }
th:first-child, td:first-child { text-align: left }
"""


def load_plots() -> ModuleType:
    try:
        from slurm_nvl.simulator import plots
    except ImportError:
        raise NvlError("a report needs matplotlib: run pip install '.[plots]' in a clone") from None
    return plots


def capacity_rows(model: Capacity) -> Rows:
    total, rows = model.racks * model.rack, [["slice", "usable nodes", "of all", "suits the jobs"]]
    for size, nodes in reversed(model.usable.items()):
        note = "best" if size == model.best else "yes" * (size in model.sizes)
        rows.append([str(size), f"{nodes:,.0f}", f"{nodes / total:.1%}", note])
    return rows


def capacity_facts(model: Capacity) -> list[str]:
    rack, cluster = (span(model.between_interruptions(racks)) for racks in (1, model.racks))
    return [
        f"{model.racks:,} racks of {model.rack}, {model.unavailable:.2%} unavailable "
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


def _table(rows: Rows) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row("td", cells) for cells in rows[1:])
    return f'<div class="wide"><table>{row("th", rows[0])}{body}</table></div>'


def _list(items: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(item)}</li>\n" for item in items) + "</ul>"


def page(model: Capacity, findings: Findings | None = None, words: Sequence[str] = ()) -> str:
    plots = load_plots()
    advice = [model.advice, *([findings.advice] if findings else [])]
    parts = [
        f"<h1>Capacity of {model.racks:,} racks</h1>",
        '<div class="advice">',
        *(f"<p>{escape(said)}</p>" for said in advice),
        "</div>",
    ]
    if findings:
        seeds = len(next(iter(findings.figures.values())))
        parts += [
            "<h2>Policies, simulated</h2>",
            _list(words[:3]),
            "<p>Goodput is the work that is kept, as a number of nodes that are always at work. "
            f"Figures are means of {seeds} seeds, ± their 95% interval.</p>",
            plots.node_use(findings),
            plots.waits(findings),
            "<h3>Where slurm-nvl loses</h3>",
            _list(findings.losses or ["Nowhere that these seeds show clearly."]),
        ]
        for title, names in TABLES.items():
            parts += [f"<h3>{title}</h3>", _table(study_rows(findings, names))]
        meanings = (f"{name}: {POLICIES[name].meaning}" for name in findings.figures)
        parts += ["<h3>Policies</h3>", _list(meanings), "<h3>Assumptions</h3>", _list(words[3:])]
    parts += [
        "<h2>Slice size, computed</h2>",
        "<p>Nodes fail independently, and a rack gives as many whole slices as its healthy nodes "
        "hold.</p>",
        _list(capacity_facts(model)),
        plots.capacity_curves(model),
        _table(capacity_rows(model)),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += (
        f'<link rel="icon" href="data:,"><title>slurm-nvl capacity</title><style>{_STYLE}</style>'
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(
        [*parts, "</body></html>\n"]
    )
