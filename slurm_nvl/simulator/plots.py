"""The report's plots, as SVG. This is the only module that needs matplotlib."""

from __future__ import annotations

import io
import re

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from slurm_nvl.simulator.capacity import Capacity
from slurm_nvl.simulator.findings import UNUSED_NODE_METRICS, WAIT_METRICS, Findings
from slurm_nvl.simulator.tally import METRICS

# Okabe and Ito's colours, which people who are colour-blind can tell apart, and then enough
# more for each policy to have its own.
_COLOURS = (
    *("#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#bbbbbb", "#009e73", "#56b4e9"),
    *("#332288", "#f0e442", "#882255", "#333333", "#999933", "#aa4499"),
)
_DASHES = ("-", "--", "-.", ":")


def _axes() -> Axes:
    axes = Figure(figsize=(9, 3.8), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes, name: str) -> str:
    figure, text = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    figure.legend(loc="outside right upper", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(text, format="svg", metadata={"Date": None})
    drawing = text.getvalue()
    return re.sub(r"<metadata>.*</metadata>", "", drawing[drawing.index("<svg") :], flags=re.S)


def capacity_curves(model: Capacity) -> str:
    axes, (rates, curves) = _axes(), model.curves
    for number, (size, nodes) in enumerate(curves.items()):
        percents, label = [100 * rate for rate in rates], f"slices of {size}"
        axes.plot(percents, nodes, _DASHES[number % 4], color=_COLOURS[number], label=label)
    axes.axvline(100 * model.unavailable, color="#555555", linewidth=0.8, label="this cluster")
    axes.set(xlabel="nodes unavailable, %", ylabel="usable nodes", xlim=(0, 100 * rates[-1]))
    axes.set_ylim(bottom=0)
    return _svg(axes, "capacity")


def node_use(findings: Findings) -> str:
    axes, policies = _axes(), list(findings.figures)
    left = [0.0] * len(policies)
    names = ("goodput_nodes", *UNUSED_NODE_METRICS)
    for name, colour in zip(names, _COLOURS, strict=False):
        widths = [findings.mean(policy, name) for policy in policies]
        bars = axes.barh(policies, widths, left=left, color=colour, label=METRICS[name].label)
        if name == names[0]:
            cells = [findings.cell(policy, name) for policy in policies]
            axes.bar_label(bars, cells, label_type="center", color="white")
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.invert_yaxis()
    axes.set_xlabel("healthy nodes, on average")
    return _svg(axes, "use")


def waits(findings: Findings) -> str:
    axes, policies = _axes(), list(findings.figures)
    names = WAIT_METRICS
    width = 0.8 / len(policies)
    for number, policy in enumerate(policies):
        found = [findings.estimate(policy, name) for name in names]
        axes.bar(
            [place - 0.4 + (number + 0.5) * width for place in range(len(names))],
            [each.mean if each else 0 for each in found],
            width,
            yerr=[(each and each.margin) or 0 for each in found],
            error_kw={"linewidth": 0.8},
            color=_COLOURS[number],
            label=policy,
        )
    axes.set_xticks(range(len(names)), [METRICS[name].heading for name in names])
    axes.set(xlabel="a job's nodes", ylabel="mean wait, hours")
    axes.set_ylim(bottom=0)
    return _svg(axes, "waits")
