"""From a command line, its environment and its script to the command that Slurm should get."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from slurm_nvl.model.errors import Refused
from slurm_nvl.policy.segments import Decision, Limits, Request, decide, group_size
from slurm_nvl.policy.standbys import Standbys, add_standbys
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
    limits: Limits | None = None  # of its partition, if that is known
    segment_from_variable: bool = False
    standbys: Standbys | None = None  # if it asks for any. The plugins add them, and say so

    @property
    def final_options(self) -> dict[str, str]:
        return self.options | _sizing(self)


class Submission:
    def __init__(
        self,
        line: CommandLine,
        environment: Mapping[str, str],
        script: Sequence[Component],
        policy: Policy,
    ) -> None:
        """Decide each component. The command line overrides variables, and they the script."""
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
            part = self._judge(typed, options, written.hints | ambient_hints | typed.hints)
            from_variable = "segment" in ambient and "segment" not in typed.options
            self.parts.append(part._replace(segment_from_variable=from_variable))

    @property
    def notices(self) -> list[str]:
        decisions = (part.decision for part in self.parts)
        return [*self._misspelled, *(decision.notice for decision in decisions if decision.notice)]

    def words(self) -> list[str]:
        """Return the real command's arguments. Ours go last, as Slurm takes the last of two."""
        needs_handover = self.notices or any(part.hints for part in self.parts)
        words: list[str] = []
        for index, part in enumerate(self.parts):
            if index > 0:
                words.append(":")
            words += part.typed.words
            words += [f"--{name}={value}" for name, value in _sizing(part).items()]
            if needs_handover and "jobid" not in part.options:
                words.append(_handover(part))
            if self._tool.name == "srun":
                words += part.typed.command
        if self._tool.name != "srun":
            words += [word for part in self.parts for word in part.typed.command]
        return words

    def _judge(self, typed: Component, options: dict[str, str], given: hints.Hints) -> Part:
        own = sizes.segment(options)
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
            group_size(*(given.get(name, 0) for name in ("tp", "cp", "ep", "etp"))),
            bool(given.get("full-rack")),
            bool(given.get("off")),
            sizes.gpus_per_node(options),
            "nodelist" in options or "nodefile" in options,
            sizes.number(options.get("ntasks", "")),
        )
        decision, standbys = decide(request, limits), None
        if given.get("standby"):
            totals = {"tasks": request.tasks, "GPUs": sizes.gpus_per_job(options)}
            obstacle = self._standby_obstacle(given, request)
            network = options.get("network", "")
            standbys = add_standbys(given["standby"], decision, limits, obstacle, totals, network)
        return Part(typed, options, given, decision, True, limits, standbys=standbys)

    def _standby_obstacle(self, given: hints.Hints, request: Request) -> str:
        kinds = {
            "a job that srun makes": self._tool.name == "srun",
            "a job with --nvl-off": request.off,
            "a borrower": given.get("borrow"),
            "a movable job": given.get("movable"),
            "a heterogeneous job": self._several,
            "a job that names its nodes": request.names_nodes,
        }
        return next((kind for kind, it_is in kinds.items() if it_is), "")


def _sizing(part: Part) -> dict[str, str]:
    """Return the options to add, which carry out the decision."""
    added = _nodes_and_segment(part)
    gpus, per_task = sizes.gpus_per_job(part.options), sizes.gpus_per_task(part.options)
    # Given a node count, Slurm assumes one task a node, which these two may contradict.
    if "nodes" in added and 0 < per_task <= gpus and "ntasks" not in part.options:
        added["ntasks"] = str(gpus // per_task)
    return added


def _nodes_and_segment(part: Part) -> dict[str, str]:
    counts, segment = part.decision.sizes, part.decision.segment
    if not segment or not counts:
        return {}
    if sizes.segment(part.options):
        # Slurm takes a segment only with the node count spelled out.
        added = {} if "nodes" in part.options else {"nodes": str(counts[0])}
        # 24.11 does not read SBATCH_SEGMENT_SIZE.
        return added | ({"segment": str(segment)} if part.segment_from_variable else {})
    if len(counts) > 2 and counts == tuple(range(counts[0], counts[-1] + 1, segment)):
        nodes = f"{counts[0]}-{counts[-1] + 1}:{segment}"  # Slurm leaves the upper end out
    else:
        nodes = ",".join(map(str, counts))
    added = {} if nodes == part.options.get("nodes") else {"nodes": nodes}
    return added | {"segment": str(segment)}


def _handover(part: Part) -> str:
    """Return the user's --extra with the handover, a last word such as ``nvl:wrapped,told,tp=8``.

    It passes the hints to job_submit.lua, which removes it again. lua/hints.lua lists its fields.
    """
    handover = ["wrapped"]
    if part.decided:
        handover.append("told")  # the user has seen the notices, so the controller omits them
    handover += [f"{name}={value}" for name, value in part.hints.items()]
    return "--extra=" + f"{part.options.get('extra', '')} nvl:{','.join(handover)}".lstrip()
