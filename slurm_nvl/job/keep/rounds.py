"""The coordinator's talk with one step of keepers: an order, and then every node's answer.

While it waits it goes on judging the job's saves, since one that is missed spoils the next count.
"""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from slurm_nvl.job.keep.keepers import Keepers
from slurm_nvl.model import keep_protocol as messages
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.keep_protocol import Message
from slurm_nvl.model.keep_record import Address, KeepRecord
from slurm_nvl.policy.keep.saves import Save, judge, learn

_TICK = 0.25  # seconds
_LONGEST_LAUNCH = 600  # seconds, for the site's Prolog may come first


class Interrupted(Exception):
    """A request has come from the runner or nvl-srun."""


class StepEnded(Exception):
    """The keepers' step is over, or did not start."""


class NoFolder(Exception):
    """Some node has no folder that is known to hold the right files."""

    def __init__(self, why: str, exposed: bool = False) -> None:
        super().__init__(why)
        self.exposed = exposed


class Request(NamedTuple):
    message: Message
    answer: Callable[[Message | None], None]

    def answering_too(self, other: Request) -> Request:
        def answer(message: Message | None) -> None:
            other.answer(message)
            self.answer(message)

        return self._replace(answer=answer)


class WholeSave(NamedTuple):
    saved: float
    largest: int


class Rounds:
    def __init__(self, record: KeepRecord, variables: Mapping[str, str]) -> None:
        self._record, self._variables = record, variables
        self._events: queue.SimpleQueue[tuple[Keepers, Message | None] | Request]
        self._events, self._numbers = queue.SimpleQueue(), itertools.count(1)
        self._keepers: Keepers | None = None
        self.request: Request | None = None  # the one that has interrupted
        self.judges = False  # whether the job's work is running
        self.dropped = ""  # why a node has dropped its copies, until that is taken note of
        self._forget_the_step()

    def _forget_the_step(self) -> None:
        self._greetings: dict[str, Message] = {}
        self._answers: dict[str, str] = {}
        self._still: dict[str, messages.Still] = {}
        self._whole: WholeSave | None = None
        self._asked = self._base = 0  # the numbers of the last order, and of the last Cut
        self._is_unjudged = self._is_unchanged = self._is_torn = False

    @property
    def nodes(self) -> list[str]:
        """Those that have a keeper."""
        return self._keepers.nodes if self._keepers else []

    @property
    def unkept(self) -> WholeSave | None:
        """A whole save that is not kept yet, and that the folders still hold as it was."""
        return self._whole if self._is_unchanged else None

    @property
    def all_are_still(self) -> bool:
        return len(self._still) == len(self.nodes)

    def put(self, request: Request) -> None:
        """For any thread."""
        self._events.put(request)

    def start(self, nodes: Sequence[str], begin: messages.Begin) -> dict[str, Address]:
        """Start a step in place of the last, and return each keeper's address."""
        if old := self._keepers:
            threading.Thread(target=old.end, daemon=True).start()
        self._keepers = None
        self._forget_the_step()
        try:
            self._keepers = Keepers(nodes, self._variables, lambda *both: self._events.put(both))
        except SlurmError as error:
            raise StepEnded(str(error)) from None
        self._keepers.order(begin)
        self._await(lambda: len(self._greetings) == len(nodes), _LONGEST_LAUNCH)
        greetings = self._greetings.values()
        if bad := [each for each in greetings if isinstance(each, messages.Unusable)]:
            worst = max(bad, key=lambda each: each.exposed)
            raise NoFolder(f"on {worst.node}, {worst.why}", worst.exposed)
        return {g.node: (g.host, g.port) for g in greetings if isinstance(g, messages.Ready)}

    def end(self, succeeded: bool) -> None:
        if self._keepers:
            self._keepers.end(succeeded)

    def tell(self, order: Message) -> None:
        if not self._keepers:
            raise StepEnded("it has ended")
        self._keepers.order(order)

    def ask(self, order: Callable[[int], Message], limit: float = math.inf) -> str:
        """Give the order with the next number, and return one node's problem with it, or ""."""
        self._asked, self._answers = next(self._numbers), {}
        self.tell(order(self._asked))
        self._await(lambda: len(self._answers) == len(self.nodes), limit)
        problems = sorted((problem, node) for node, problem in self._answers.items() if problem)
        return "".join(f"on {node}, {problem}" for problem, node in problems[:1])

    def cut(self, generation: int, limit: float = math.inf) -> str:
        """Make a generation of the unkept save. Return the problem, which may be CHANGED."""
        whole, self._is_torn = self._whole, False
        problem = self.ask(lambda order: self._new_base(order, generation), limit)
        if self._whole is whole:
            self._whole = None
        has_changed = self._is_torn or messages.CHANGED in self._answers.values()
        return messages.CHANGED if has_changed else problem

    def look_a_last_time(self, limit: float) -> None:
        self.ask(messages.LastLook, limit)
        self._await(lambda: self.all_are_still and not self._is_unjudged, 1, quietly=True)

    def wait(self, seconds: float = _TICK) -> None:
        """Take in one event, if any comes in time. Raise Interrupted or StepEnded."""
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return self._judge()
        if isinstance(event, Request):
            self.request = event
            raise Interrupted
        keepers, report = event
        if keepers is self._keepers and report is None:
            keepers.end()
            self._keepers = None
            raise StepEnded(keepers.last_words)
        if keepers is self._keepers and report is not None:
            self._hear(report)
        return self._judge()

    def _await(self, done: Callable[[], bool], limit: float, quietly: bool = False) -> None:
        deadline = time.monotonic() + limit
        while not done():
            if time.monotonic() > deadline:
                if quietly:
                    return
                raise NoFolder(f"a node did not answer within {limit:.0f} s")
            self.wait()

    def _hear(self, report: Message) -> None:
        match report:
            case messages.Ready() | messages.Unusable():
                self._greetings[report.node] = report
            case messages.Done(node, 0, problem):
                self.dropped = f"on {node}, {problem}"
            case messages.Done(node, self._asked, problem):
                self._answers[node] = problem
            case messages.Changing() | messages.Still() if report.base != self._base:
                self._is_torn = True  # it has changed between its last report and the cut
            case messages.Changing():
                self._still.pop(report.node, None)
                self._is_unchanged = False
            case messages.Still():
                self._still[report.node] = report
                self._is_unjudged, self._is_unchanged = True, False

    def _judge(self) -> None:
        if not (self.judges and self._is_unjudged and self._keepers and self.all_are_still):
            return
        reports = [self._still[node] for node in self.nodes]
        save = judge(reports, self._record.history, time.time())
        self._is_unjudged = save is Save.PARTIAL  # which time alone can change
        self._is_unchanged = save is Save.NONE and not any(each.removed for each in reports)
        if save in (Save.WHOLE, Save.MISSED):
            self._record.history = learn(reports, self._record.history, save)
            saved = max(each.saved for each in reports if each.added)
            whole = WholeSave(saved, max(each.size for each in reports))
            self._whole = whole if save is Save.WHOLE else None
            self.tell(self._new_base(next(self._numbers), 0))

    def _new_base(self, order: int, generation: int) -> messages.Cut:
        self._base, self._still, self._is_unchanged = order, {}, False
        return messages.Cut(order, generation)
