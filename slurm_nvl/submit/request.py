"""From a command line, its environment and its script to the command that Slurm should get."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from slurm_nvl.model.errors import Refused
from slurm_nvl.policy.segments import Decision, Request, decide, group_size
from slurm_nvl.submit import hints, sizes
from slurm_nvl.submit.options import CommandLine, Component
from slurm_nvl.submit.policy import Policy

_INHERITED = ("extra", "no-requeue")  # by later components, as in Slurm


class Part(NamedTuple):
    """One component, with all its sources merged, and what was decided for it."""

    typed: Component
    options: dict[str, str]
    hints: hints.Hints
    decision: Decision
    decided: bool  # False where only the controller knows enough


class Submission:
    def __init__(
        self,
        line: CommandLine,
        environment: Mapping[str, str],
        script: Sequence[Component],
        policy: Policy,
    ) -> None:
        """The command line wins over the environment, and that over the script."""
        self._tool, self._policy = line.tool, policy
        variables = line.tool.variables.items()
        ambient = {option: text for name, option in variables if (text := environment.get(name))}
        ambient_hints = hints.from_environment(environment)
        self._misspelled = hints.misspelled_variables(environment)
        self._several = max(len(line.components), len(script)) > 1
        self.parts: list[Part] = []
        inherited: dict[str, str] = {}
        for typed, written in zip_longest(line.components, script, fillvalue=Component()):
            options = inherited | written.options | ambient | typed.options
            inherited = {name: options[name] for name in _INHERITED if name in options}
            self.parts.append(
                self._judge(typed, options, written.hints | ambient_hints | typed.hints)
            )

    @property
    def notices(self) -> list[str]:
        decisions = (part.decision for part in self.parts)
        return [*self._misspelled, *(decision.notice for decision in decisions if decision.notice)]

    def words(self) -> list[str]:
        """The real command's arguments. Ours go last in each component: Slurm takes the last."""
        needs_handover = self.notices or any(part.hints for part in self.parts)
        words: list[str] = []
        for index, part in enumerate(self.parts):
            if index > 0:
                words.append(":")
            words += part.typed.words + _sizing(part)
            if needs_handover and "jobid" not in part.options:
                words.append(_handover(part))
            if self._tool.name == "srun":
                words += part.typed.command
        if self._tool.name != "srun":
            words += [word for part in self.parts for word in part.typed.command]
        return words

    def _judge(self, typed: Component, options: dict[str, str], given: hints.Hints) -> Part:
        own = sizes.number(options.get("segment", "")) or None
        if "jobid" in options:
            notice = "hints do nothing for a step: give them to the job" if typed.hints else None
            return Part(
                typed, options, {}, Decision((), own, "it is a step of a job", notice), True
            )
        batch = self._tool.name == "sbatch" and "no-requeue" not in options
        if given.get("borrow") and (self._several or not batch):
            raise Refused(
                "a borrower must be a batch job of one component that can be requeued: "
                "drop --nvl-borrow",
                [["--nvl-borrow=0"]],
            )
        limits = self._policy.limits(options.get("partition"))
        if limits is None:
            reason = "the default partition is not known here, so the controller decides"
            return Part(typed, options, given, Decision((), own, reason), False)
        request = Request(
            sizes.node_counts(options, limits.gpus_per_node),
            own,
            group_size(*(given.get(name, 0) for name in hints.NUMBERS)),
            bool(given.get("full-rack")),
            bool(given.get("off")),
            sizes.gpus_per_node(options),
            "nodelist" in options or "nodefile" in options,
            sizes.number(options.get("ntasks", "")),
        )
        return Part(typed, options, given, decide(request, limits), True)


def _sizing(part: Part) -> list[str]:
    """The --nodes and --segment options that carry out the decision."""
    counts, segment = part.decision.sizes, part.decision.segment
    if not segment or not counts:
        return []
    if "segment" in part.options:  # Slurm takes one only with the node count spelled out
        return [] if "nodes" in part.options else [f"--nodes={counts[0]}"]
    if len(counts) > 2 and counts == tuple(range(counts[0], counts[-1] + 1, segment)):
        nodes = f"{counts[0]}-{counts[-1]}:{segment}"
    else:
        nodes = ",".join(map(str, counts))
    if nodes == part.options.get("nodes"):
        return [f"--segment={segment}"]
    return [f"--nodes={nodes}", f"--segment={segment}"]


def _handover(part: Part) -> str:
    """The user's --extra with the handover, a last word such as ``nvl:wrapped,told,tp=8``.

    It passes the hints to job_submit.lua, which removes it again. lua/hints.lua lists its fields.
    """
    handover = ["wrapped"]
    if part.decided:
        handover.append("told")  # the user has seen the notices, so the controller omits them
    handover += [f"{name}={value}" for name, value in part.hints.items()]
    return "--extra=" + f"{part.options.get('extra', '')} nvl:{','.join(handover)}".lstrip()
