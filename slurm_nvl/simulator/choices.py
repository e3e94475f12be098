"""Studies that take more than one round of replays: enough seeds, cut penalties, and spares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from slurm_nvl.simulator.findings import Estimate, Findings
from slurm_nvl.simulator.policies import ALL_POLICIES
from slurm_nvl.simulator.study import Study
from slurm_nvl.simulator.tally import Figures

Runner = Callable[[Study], dict[str, list[Figures]]]

CUT_LOSSES = (0, 0.2, 0.43)
MOST_SEEDS = 48

_MOST_SPARES = 3


def run_until_settled(study: Study, most_seeds: int, run: Runner) -> tuple[Study, Findings]:
    """Run a study, doubling its seeds until `Findings.is_settled` or `most_seeds`."""
    figures = run(study)
    while len(study.seeds) < most_seeds and not Findings(figures).is_settled:
        first, count = max(study.seeds) + 1, min(len(study.seeds), most_seeds - len(study.seeds))
        more = range(first, first + count)
        for policy, runs in run(replace(study, seeds=more)).items():
            figures[policy] += runs
        study = replace(study, seeds=[*study.seeds, *more])
    return study, Findings(figures)


def gains_by_cut_loss(
    study: Study, findings: Findings, run: Runner
) -> dict[float, dict[str, Estimate | None]]:
    """Return our best policy's gain in goodput over each stock one, at each cut penalty."""
    ours = next(name for name in findings.ranked if ALL_POLICIES[name].spares)
    stock = [name for name in study.policies if not ALL_POLICIES[name].spares]
    # The penalty changes nothing for a policy that cuts no group.
    cutting = [name for name in (ours, *stock) if findings.mean(name, "groups_cut")]
    gains = {}
    for loss in CUT_LOSSES:
        figures = dict(findings.figures)
        if cutting and loss != study.assumed.cut_loss:
            assumed = replace(study.assumed, cut_loss=loss)
            figures |= run(replace(study, assumed=assumed, policies=cutting))
        gains[loss] = {name: Findings(figures).gain(ours, name) for name in stock}
    return gains


class Recommendation(NamedTuple):
    spares: int
    standbys: int
    words: str


def recommend(study: Study, run: Runner) -> Recommendation:
    """Choose spares and standbys: the present spares and none, unless others are clearly better."""
    shape, present = study.config.rack, study.config.rack.spares

    def with_spares(count: int, *policies: str) -> dict[str, list[Figures]]:
        config = replace(study.config, rack=replace(shape, spares=count))
        return run(replace(study, config=config, policies=policies))

    def best_of(figures: dict[int, list[Figures]], usual: int) -> tuple[int, str]:
        found = Findings({str(count): runs for count, runs in figures.items()})
        gains = {
            n: gain for n in figures if n != usual and (gain := found.gain(str(n), str(usual)))
        }
        better = [count for count, gain in gains.items() if gain.clear and gain.mean > 0]
        seen = ", ".join(f"{count}: {gain.text('+.1%')}" for count, gain in gains.items())
        return max(better, key=lambda count: gains[count].mean, default=usual), seen

    counts = sorted({*range(min(_MOST_SPARES + 1, shape.nodes)), present})
    spares, seen = best_of({n: with_spares(n, "default")["default"] for n in counts}, present)
    words = f"Spares in each rack: {spares}. Goodput against {present}, with {seen}."
    names = ["recovery", "standby-1", "standby-2"][: spares + 1]
    standbys, seen = best_of(dict(enumerate(with_spares(spares, *names).values())), 0)
    if seen:
        words += f" Standbys in each slice: {standbys}. Goodput against none, with {seen}."
    return Recommendation(spares, standbys, words)
