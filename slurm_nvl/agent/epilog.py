"""The Epilog: it gathers the facts of a job's end on this node, and makes the moves that follow.

While it runs, the node is COMPLETING and out of the scheduler's reach. It starts on each node of a
failed job, so it imports little and reads no config: its arguments are recovery.fault_grace and
health.probe_timeout. The slow moves are programs of their own, each with a time limit.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping

from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.exhaustive import unreachable
from slurm_nvl.model.protocol import ProbeRequest
from slurm_nvl.policy.job_end import (
    EXTENSION,
    Exit,
    JobEnd,
    Move,
    Probe,
    Verdict,
    decide,
    told_to_an_epilog,
)

# In seconds:
_FENCE_LIMIT, _CHECK_LIMIT = 30, 55
_PAUSES = (0.4, 0.6, 1, 1, 2)  # before each look for the fence
_TAKEN_WITHIN = 2  # a running watcher takes a request within this
_REPORT_TIME = 5  # for the watcher to report and answer, after its probes
_GLANCE = 0.05


class Epilog:
    def __init__(
        self, variables: Mapping[str, str], folder: ChecksFolder, grace: float, probe_timeout: float
    ) -> None:
        self._variables, self._folder = variables, folder
        self._grace, self._probe_timeout = grace, probe_timeout
        self._job, self._node = variables["SLURM_JOB_ID"], variables["SLURMD_NODENAME"]
        self._request = ProbeRequest(self._job, int(variables.get("SLURM_JOB_START_TIME") or 0))
        self._asked_at: float | None = None

    def run(self) -> None:
        end = self._first_facts()
        while True:
            end = self._with_probe(end)
            match move := decide(end, self._grace).move:
                case Move.ASK_SLURM:
                    from slurm_nvl.slurm.from_epilog import was_preempted

                    end = end._replace(preempted=was_preempted(self._job, _FENCE_LIMIT))
                case Move.FENCE:
                    self._see_to_the_fence()
                    end = end._replace(fenced=True)
                case Move.PROBE:
                    self._folder.ask(self._request)
                    self._asked_at = time.monotonic()
                case Move.WAIT:
                    time.sleep(_GLANCE)
                case Move.CHECK:
                    return self._check()
                case Move.LET_GO | Move.READ_ERRORS | Move.REQUEUE:  # the last two: while it runs
                    return None
                case _:
                    unreachable(move)

    def _first_facts(self) -> JobEnd:
        end = told_to_an_epilog(self._variables)
        if end.exit is not Exit.FAILED:
            return end
        if self._folder.is_untaken(self._request):  # the job's hold has only just asked
            self._asked_at = time.monotonic()
        end = end._replace(recent_failures=self._folder.recent_failures())
        if decide(self._with_probe(end), self._grace).move is not Move.FENCE:
            return end  # which spares a storm of jobs the reading of slurm.conf
        from slurm_nvl.slurm.from_epilog import names_our_task_epilog

        slurm_conf = self._variables.get("SLURM_CONF", "")
        return end._replace(has_task_epilog=names_our_task_epilog(slurm_conf))

    def _with_probe(self, end: JobEnd) -> JobEnd:
        """Add what this node's watcher has made of the request, whether the hold's or our own."""
        answer = self._folder.answer_to(self._request)
        # An older answer is about a step that failed earlier in the run.
        if answer and time.time() < answer.at + self._grace + 2 * EXTENSION:
            verdict = Verdict.IN_TROUBLE if answer.failed else Verdict.SOUND
            return end._replace(probe=Probe.OVER, verdict=verdict)
        if self._asked_at is None:
            return end
        untaken = self._folder.is_untaken(self._request)
        patience = _TAKEN_WITHIN if untaken else self._probe_timeout + _REPORT_TIME
        may_come = self._folder.has_a_watcher and time.monotonic() < self._asked_at + patience
        return end._replace(probe=Probe.UNDER_WAY if may_come else Probe.OVER)

    def _see_to_the_fence(self) -> None:
        """Make the job's fence, or wait for it. Any node may be the dead one, so three try.

        The others look five times, which takes longer behind a busy controller, as the making does.
        """
        from slurm_nvl.model.hostlist import expand
        from slurm_nvl.slurm.from_epilog import is_kept

        nodes = expand(self._variables["SLURM_JOB_NODELIST"])
        makes_it_after = {nodes[(len(nodes) - 1) // 2]: 2, nodes[0]: 0, nodes[-1]: 0}  # looks
        deadline = time.monotonic() + _FENCE_LIMIT
        for looks, pause in enumerate(_PAUSES):
            if makes_it_after.get(self._node) == looks:
                return _run_module("slurm_nvl.agent.fence", limit=deadline - time.monotonic())
            time.sleep(pause)
            if (left := deadline - time.monotonic()) <= 0 or is_kept(self._job, self._node, left):
                break
        return None

    def _check(self) -> None:
        if not self._folder.has_a_watcher:  # count this failure, as its answer would have
            self._folder.answer({self._request}, failed=False)
        _run_module("slurm_nvl", "health", "check", "--drain", limit=_CHECK_LIMIT)


def _run_module(*words: str, limit: float) -> None:
    import contextlib
    import subprocess

    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run([sys.executable, "-m", *words], timeout=limit)


if __name__ == "__main__":
    Epilog(os.environ, ChecksFolder(), *map(float, sys.argv[1:])).run()
