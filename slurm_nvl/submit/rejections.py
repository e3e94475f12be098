"""What Slurm itself would say no to, as far as the request shows it.

This serves --nvl-explain and the commands that a refusal suggests. A real submission is never
stopped by it, since Slurm then answers for itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from slurm_nvl.model.errors import Refused
from slurm_nvl.policy.segments import Limits
from slurm_nvl.submit import sizes
from slurm_nvl.submit.request import Part
from slurm_nvl.submit.tools import Tool

Release = tuple[int, int]

_FIRST, _LAST = (0, 0), (99, 99)
_LARGEST_IN_A_LIST = 16_383  # nodes
_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task")
_EXCLUSIVE = [
    *itertools.combinations(("mem", "mem-per-cpu", "mem-per-gpu"), 2),
    *itertools.product(
        ("ntasks-per-gpu",),
        ("ntasks-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task"),
    ),
    ("cpus-per-gpu", "cpus-per-task"),
    ("exclusive", "oversubscribe"),
    ("quiet", "verbose"),
]


class Rejection(NamedTuple):
    why: str  # the fault, a colon, and the fix
    since: Release = _FIRST
    before: Release = _LAST
    fixes: tuple[str, ...] = ()  # options, any one of which may make it pass

    @property
    def by_every_release(self) -> bool:
        return (self.since, self.before) == (_FIRST, _LAST)

    def __str__(self) -> str:
        which = "Slurm"
        if self.since != _FIRST:
            which = "Slurm {}.{:02} or later".format(*self.since)
        elif self.before != _LAST:
            which = "Slurm before {}.{:02}".format(*self.before)
        return f"{which} would reject this job, as {self.why}"

    def refusal(self) -> Refused:
        return Refused(str(self), [[fix] for fix in self.fixes])


def rejections(part: Part) -> list[Rejection]:
    if "jobid" in part.options:
        return []
    return list(_malformed(part.options)) or list(_Job(part).rejections())


def doubts(tool: Tool, part: Part) -> Iterator[str]:
    """Yield a warning for each option that Slurm may reject, depending on the site."""
    for name in part.options:
        if name not in tool.takes_value:
            spelled = f"-{name}" if len(name) == 1 else f"--{name}"
            yield f"{tool.name} would reject {spelled!r}, unless a plugin here adds that option"
    if "jobid" in part.options:
        return
    counts, segment = part.decision.sizes, part.decision.segment or 1
    tasks, each = (sizes.number(part.options.get(n, "")) for n in ("ntasks", "ntasks-per-node"))
    if tasks and segment > 1 and not counts:
        yield "Slurm may reject this job, as --segment must divide its node count: add --nodes"
    if counts and 0 < counts[-1] * each < tasks:
        yield (
            f"Slurm rejects this job or ignores --ntasks-per-node, as {counts[-1]} nodes of "
            f"{each} tasks do not hold {tasks}: change one count"
        )


def script_fault(script: bytes) -> str | None:
    """Return what is wrong with how a script was saved, if anything. It can still be parsed."""
    if script.startswith(b"\xef\xbb\xbf"):
        return "it starts with a byte order mark: save it without one"
    if b"\0" in script:
        return "it holds a NUL byte: save it as UTF-8 text"
    if not script.startswith(b"#!"):
        return "its first line does not start with #!: make that #!/bin/bash"
    if b"\r\n" in script:
        return "it has DOS line breaks: run dos2unix on it"
    if b"\r" in script.partition(b"\n")[0]:
        return "its lines end in carriage returns: run mac2unix on it"
    return None


def _malformed(options: Mapping[str, str]) -> Iterator[Rejection]:
    for name in _COUNTS:
        text = options.get(name, "1")
        if not (sizes.number(text) and text[-1].isdigit()):
            yield Rejection(f"--{name} is {text[:40]!r}: give a whole number above 0")
    if options.get("gpus") and not options["gpus"].rstrip("kKmM")[-1:].isdigit():
        yield Rejection(f"--gpus is {options['gpus'][:40]!r}: end it with a number of GPUs")
    nodes = options.get("nodes", "1")
    largest = sizes.listed(nodes)[-1]
    if _is_list(nodes) and (largest > _LARGEST_IN_A_LIST or set(nodes) & set("kKmM")):
        yield Rejection(f"--nodes is a list: give plain numbers of at most {_LARGEST_IN_A_LIST}")
    for one, other in _EXCLUSIVE:
        if one in options and other in options:
            yield Rejection(f"--{one} and --{other} exclude each other: leave one out")
    if "gpus-per-socket" in options and not options.keys() & {
        "sockets-per-node",
        "extra-node-info",
    }:
        yield Rejection("--gpus-per-socket needs --sockets-per-node: add that")
    if "nodes" in options and _is_arbitrary(options):
        yield Rejection("--distribution=arbitrary takes no node count: leave one out")


def _is_arbitrary(options: Mapping[str, str]) -> bool:
    return options.get("distribution", "").startswith("arbitrary")


def _is_list(nodes: str) -> bool:
    return "," in nodes or ":" in nodes


class _Job:
    """The counts that Slurm will see, the wrapper's own included. Each is 0 if it is not given."""

    def __init__(self, part: Part) -> None:
        options = self.options = part.final_options
        self.limits = part.limits if part.limits and part.limits.mode != "off" else None
        self.segment = sizes.segment(options) or 0
        self.tasks = sizes.number(options.get("ntasks", ""))
        self.tasks_per_node = sizes.number(options.get("ntasks-per-node", ""))
        self.tasks_per_gpu = sizes.tasks_per_gpu(options)
        self.gpus = sizes.gpus_per_job(options)
        self.gpus_per_node = sizes.gpus_per_node(options)
        self.gpus_per_task = sizes.gpus_per_task(options)
        self.named = sizes.named(options)
        self.nodes = self.asked = sizes.listed(options["nodes"]) if "nodes" in options else ()
        if self.tasks and self.asked:  # Slurm gives no node that would have no task
            self.nodes = tuple(n for n in self.asked if n <= self.tasks) or (self.tasks,)
        self.exact = len(self.asked) == 1 or (self.named > 0 and not self.asked)
        if self.gpus_per_task and self.exact and not self.tasks:
            self.tasks = (self.asked or [self.named])[0] * (self.tasks_per_node or 1)

    def rejections(self) -> Iterator[Rejection]:
        yield from self._gpus_and_tasks()
        if self.nodes:
            yield from self._gpus_and_nodes(self.nodes[0], self.nodes[-1])
        if self.limits:
            yield from self._gpus_of_a_node(self.limits.gpus_per_node)
            yield from self._racks_without_a_node_count(self.limits)
        if self.segment:
            yield from self._segment()
        yield from self._options_of_some_releases()

    def _gpus_and_tasks(self) -> Iterator[Rejection]:
        gpus, per_node, per_task = self.gpus, self.gpus_per_node, self.gpus_per_task
        for whole, of_whole, each, of_each in (
            (gpus, "GPUs", per_node, "GPUs a node"),
            (gpus, "GPUs", per_task, "GPUs a task"),
            (per_node, "GPUs a node", per_task, "GPUs a task"),
            (0 if per_node else self.tasks, "tasks", self.tasks_per_gpu, "tasks a GPU"),
        ):
            if whole and each and whole % each:
                yield Rejection(
                    f"its {whole} {of_whole} are no multiple of its {each} {of_each}: change one"
                )
        if per_task and gpus and self.tasks and gpus != self.tasks * per_task:
            yield Rejection(
                f"its {self.tasks} tasks take {self.tasks * per_task} GPUs, and it asks for "
                f"{gpus}: give --ntasks={gpus // per_task}, or leave --gpus out"
            )
        on_a_node = self.tasks_per_node * per_task
        if per_node and on_a_node and per_node != on_a_node:
            yield Rejection(
                f"a node's tasks take {on_a_node} GPUs, and it asks for {per_node} a node: "
                "leave one count out"
            )
        by_tasks = per_task or (self.tasks_per_gpu and not (per_node or self.exact))
        if by_tasks and not (gpus or self.tasks):
            yield Rejection("its GPUs depend on a number of tasks that it lacks: add --ntasks")

    def _gpus_and_nodes(self, least: int, most: int) -> Iterator[Rejection]:
        gpus, per_node = self.gpus, self.gpus_per_node
        if self.tasks_per_gpu and not (gpus or per_node):
            gpus = self.tasks // self.tasks_per_gpu
            if least == most < gpus and gpus % least:
                yield Rejection(
                    f"{least} nodes cannot share the {gpus} GPUs of its tasks equally: "
                    "change --nodes or --ntasks"
                )
        if 0 < gpus < least:
            yield Rejection(f"it has {gpus} GPUs for {least} nodes: give each node one or more")
        elif gpus and per_node and not least <= gpus // per_node <= most:
            yield Rejection(
                f"{gpus} GPUs at {per_node} a node make {gpus // per_node} nodes, which its "
                "--nodes or --ntasks does not allow: leave one count out"
            )
        if self.gpus_per_task and 0 < self.tasks <= (least - 1) * self.tasks_per_node:
            yield Rejection(
                f"{self.tasks} tasks at {self.tasks_per_node} a node do not fill {least} nodes: "
                "leave one count out",
                since=(25, 11),
            )

    def _gpus_of_a_node(self, has: int) -> Iterator[Rejection]:
        wanted = max(self.gpus_per_node, self.gpus_per_task * (self.tasks_per_node or 1))
        if wanted > has:
            yield Rejection(
                f"it needs {wanted} GPUs on a node, and nodes here have {has}: ask for fewer"
            )
            return
        by_gpus = {k: v for k, v in self.options.items() if k != "ntasks-per-node"}
        if self.nodes and (needed := sizes.needed(by_gpus, has)) > self.nodes[-1]:
            yield Rejection(
                f"its GPUs need {needed} nodes, and it allows {self.nodes[-1]}: ask for more nodes",
                fixes=(f"-N{needed}",),
            )

    def _racks_without_a_node_count(self, limits: Limits) -> Iterator[Rejection]:
        # The block plugin counts racks by the job's minimum of nodes, which --gpus-per-task
        # leaves at 1.
        uncounted = self.gpus_per_task and not (self.nodes or self.named or self.tasks_per_node)
        if uncounted and (needed := sizes.needed(self.options, limits.gpus_per_node)) > limits.rack:
            yield Rejection(
                f"its tasks need more than a rack, and it gives no node count: add -N{needed}",
                fixes=(f"-N{needed}",),
            )

    def _segment(self) -> Iterator[Rejection]:
        segment, is_list = self.segment, _is_list(self.options.get("nodes", ""))
        if self.limits and segment > self.limits.rack:
            yield Rejection(
                f"--segment={segment} is larger than a rack: use {self.limits.slice} or less",
                before=(25, 11),
            )
        # The block plugin grants only the least of a range, but tries each count of a list.
        tried = (self.nodes if is_list else self.nodes[:1]) or (self.named or 1,)
        if all(count % segment for count in tried):
            yield self._does_not_divide(tried[0])
        if self.asked:  # the client tests one count, before the tasks have lowered it
            tested = self.asked[-1] if is_list else self.asked[0]
            if tested > segment and tested % segment:
                yield self._does_not_divide(tested)._replace(since=(26, 5))
        if tried[0] > segment and 0 < self.named <= tried[0]:
            yield Rejection(
                "it names its nodes and has several segments: leave the names out, or the segment",
                before=(25, 11) if self.named == tried[0] else _LAST,
                fixes=("--nvl-off",),
            )
        # Where the mode is enforce, job_submit.lua asks for such a job's GPUs by the node.
        gpus, count = self.gpus or self.tasks * self.gpus_per_task, tried[0] // segment
        if count > 1 and gpus % count and not (self.limits and self.limits.mode == "enforce"):
            yield Rejection(f"{count} segments cannot share {gpus} GPUs: use --gpus-per-node")

    def _options_of_some_releases(self) -> Iterator[Rejection]:
        options = self.options
        for name in ("spread-segments", "consolidate-segments"):
            if name in options:
                yield Rejection(f"it has no --{name}: leave that out", before=(25, 11))
        if "gpus-per-node" in options and sizes.gpus_among(options.get("gres", "")):
            why = "--gpus-per-node and --gres=gpu exclude each other: leave one out"
            yield Rejection(why, since=(26, 5))
        if self.limits and _is_arbitrary(options):
            why = "block topology allows no --distribution=arbitrary: give that to srun in the job"
            yield Rejection(why, since=(26, 5))

    def _does_not_divide(self, nodes: int) -> Rejection:
        segment = self.segment
        if nodes > segment:
            below = nodes - nodes % segment
            return Rejection(
                f"--segment={segment} does not divide {nodes} nodes: "
                f"use -N{below} or -N{below + segment}, or leave --segment out",
                fixes=(f"-N{below}", f"-N{below + segment}"),
            )
        if not (self.nodes or self.named):
            return Rejection("--segment needs the node count: add --nodes", before=(26, 5))
        return Rejection(
            f"--segment={segment} is larger than its {nodes} nodes: leave --segment out",
            before=(26, 5),
            fixes=(f"--segment={nodes}",),
        )
