"""nvl-srun in a job that has standbys: run a step on working nodes, and again after a swap.

While its step runs it sleeps, until srun ends or the daemon wakes it.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from slurm_nvl.job.claims import locked_claims
from slurm_nvl.job.cut_off import errors_so_far
from slurm_nvl.job.keep.client import KeptFolder
from slurm_nvl.job.launch import Launcher, StepRequest, warm_standbys_up
from slurm_nvl.job.own_run import SLOW_POLL, OwnRun
from slurm_nvl.job.run_files import failed_step_mark
from slurm_nvl.job.srun import Signals, Srun
from slurm_nvl.job.step_input import StepInput
from slurm_nvl.job.variables import of_nodes, seen_by_the_script
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.hostlist import fold, natural
from slurm_nvl.model.protocol import NODES_VARIABLE
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.policy.swaps.choice import choose_ranks

_PATIENCE, _LONGEST_END = 0.3, 5  # seconds for srun to end by itself, and to end at all
_INTERRUPT_LASTS = 40  # seconds that srun may take to end after SIGINT


def supervise(asked: Callable[[], StepRequest], variables: Mapping[str, str]) -> int | None:
    """Run the step, and return srun's code. None if the job has no standbys, and nothing ran."""
    signals = Signals()
    run = OwnRun(variables, signals, "nvl-srun")
    if not run.job.marks.standby:
        signals.unblock()
        return None
    return _Supervisor(run, signals, asked(), variables).run()


def on_all_nodes(variables: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables with which a plain srun takes the standbys too."""
    if not seen_by_the_script(variables):
        return [], dict(variables)
    signals = Signals()
    run = OwnRun(variables, signals, "nvl-srun")
    signals.unblock()
    failed = run.job.nodes.intersection(run.gone)
    found = of_nodes(variables, sorted(run.job.nodes - failed, key=natural))
    del found[NODES_VARIABLE]
    return [f"--exclude={fold(failed)}"] if failed else [], found


class _Supervisor:
    def __init__(
        self, run: OwnRun, signals: Signals, request: StepRequest, variables: Mapping[str, str]
    ) -> None:
        self._run, self._signals, self._request, self._variables = run, signals, request, variables
        self._allowed = self._allowed_ranks()
        self._count, self._each = request.shape(len(self._allowed), run.job.marks.tasks)
        self._input = StepInput(request.reads_input)
        # What a script has streamed to the step is gone, and only a new run of it brings it again.
        self._repeats = not (run.job.batch and self._input.is_a_stream)
        self._launcher = Launcher(request, variables, self._repeats)
        self._mark = failed_step_mark(variables)
        self._kept = KeptFolder.of(run, variables)

    def _allowed_ranks(self) -> list[int]:
        """Return the ranks that the step's options leave it. A node's name stands for its rank."""
        request, rank_of = self._request, self._run.lineup.rank_of
        if unknown := set(request.nodelist).difference(rank_of):
            raise UsageError(f"{fold(unknown)} is not among the job's working nodes: name those")
        ranks = self._run.ranks[request.relative :]
        named = {rank_of[node] for node in request.nodelist} or set(ranks)
        named -= {rank_of.get(node) for node in request.exclude}
        return [rank for rank in ranks if rank in named]

    def run(self) -> int:
        """Run the step. Until it succeeds, a file tells the script's TaskEpilog that it has not."""
        if self._run.job.batch:
            with contextlib.suppress(OSError):
                os.close(os.open(self._mark, os.O_CREAT | os.O_EXCL, 0o600))
        try:
            code = self._run_attempts(self._claim_ranks())
        finally:
            with locked_claims(self._variables) as claims:
                claims.live = [claim for claim in claims.live if claim.pid != os.getpid()]
                claims.has_supervised &= self._run.job.batch  # nothing else would remove the file
        if code and self._kept and self._run.goes_on:  # as the script may go on saving
            self._restore([], again=False)
        with contextlib.suppress(OSError):
            if code:
                os.utime(self._mark, follow_symlinks=False)
            else:
                os.unlink(self._mark)
        return code

    def _claim_ranks(self) -> list[int]:
        """Choose the step's ranks beside the other steps of this script, and claim them."""
        lineup = self._run.lineup
        with locked_claims(self._variables) as claims:
            # A step on every node, such as a monitor, leaves no choice, and so does not count.
            beside = (claim for claim in claims.live if len(claim.nodes) < len(lineup.working))
            nodes = {node for claim in beside for node in claim.nodes}
            taken = {lineup.rank_of[node] for node in nodes.intersection(lineup.rank_of)}
            ranks = self._allowed[: self._count]
            if self._request.relative is None:
                ranks = choose_ranks(self._count, self._allowed, taken, lineup.rack_of)
            claims.add(os.getpid(), [lineup.working[rank] for rank in ranks], self._repeats)
        racks, marks = {lineup.rack_of[rank] for rank in ranks}, self._run.job.marks
        if len(racks) > 1 and self._count <= marks.segment - marks.standby:
            self._run.say(
                f"this step spans the racks {', '.join(sorted(racks))}: "
                "to keep it in one, place the job's steps with --relative"
            )
        return ranks

    def _run_attempts(self, ranks: Sequence[int]) -> int:
        run, attempt, own = self._run, 0, set(ranks)
        unused = [rank for rank in run.ranks if rank not in own]
        if seen := seen_by_the_script(self._variables):
            self._follow_swaps(seen.working)
        else:
            warm_standbys_up(run.lineup.standbys, self._variables)
        restored = 0  # the last attempt that has had its kept files
        while True:
            working = run.lineup.working
            nodes = [working[rank] for rank in ranks]
            if unreplaced := set(nodes).intersection(run.lineup.unreplaced):
                return run.give_up(f"{fold(unreplaced)} failed, and no standby is left in its rack")
            if self._kept and not (whole := self._restore(ranks, again=attempt > restored)):
                if whole is None and run.goes_on:
                    self._follow_swaps(nodes)
                    continue
                return run.give_up("the kept folders cannot be brought back") if run.goes_on else 1
            others, restored = [working[rank] for rank in unused], attempt
            launched, errors_before = time.time(), errors_so_far()
            step = self._launcher.step(nodes, others, self._each, attempt)
            srun, began = Srun(*step, self._signals), time.monotonic()
            code = self._see_through(srun, nodes)
            if self._kept and (code or run.job.marks.signal):
                self._kept.stopped(failed=bool(code))
            if code == 1 and run.is_worth_another_try(launched, errors_before):
                continue
            by_hand = srun.interrupted and time.monotonic() < srun.interrupted + _INTERRUPT_LASTS
            if not by_hand:
                run.look_patiently()
            if by_hand or not run.ended_for_a_node(bool(code), nodes, time.monotonic() - began):
                if code and attempt and not by_hand:
                    run.await_the_time_out()
                # A program that stops at its signal has not finished, even if it exits with 0.
                return code or int(not set(nodes).isdisjoint(run.job.swaps.told))
            if not run.await_cut_off_nodes(nodes):
                return code or 1
            if not (srun.ended_by_itself or run.old_tasks_end(self._old_steps(nodes))):
                return run.give_up("the tasks of the old step do not end")
            if not self._repeats:
                return run.give_up("a node failed, and the step's input cannot be read again")
            for rank, old in enumerate(nodes):
                if (new := run.lineup.working[ranks[rank]]) != old:
                    run.say(f"{new} takes rank {rank} from {old}, and the step starts again")
            self._follow_swaps(nodes)
            self._input.rewind()
            attempt += 1

    def _restore(self, ranks: Sequence[int], again: bool) -> bool | None:
        """Give these ranks their kept files, if need be. None if the job has changed meanwhile."""
        assert self._kept
        order, working = self._run.ranks, self._run.lineup.working
        own = [index for index, rank in enumerate(order) if rank in ranks]
        return self._kept.start_step([working[rank] for rank in order], own, again)

    def _old_steps(self, nodes: Collection[str]) -> list[JobStep]:
        return [step for step in self._run.steps() if step.supervised and step.nodes == set(nodes)]

    def _follow_swaps(self, nodes: Collection[str]) -> None:
        lineup = self._run.lineup
        for old in set(nodes).intersection(lineup.rank_of).difference(lineup.working):
            self._launcher.follow(old, lineup.working[lineup.rank_of[old]])

    def _see_through(self, srun: Srun, nodes: Collection[str]) -> int:
        while (code := srun.wait(SLOW_POLL)) is None:
            # The daemon's SIGURG comes just as the step ends, and a look then would delay us.
            if (code := srun.wait(_PATIENCE)) is not None:
                break
            if self._run.look() and self._run.must_leave(nodes):
                return srun.end(0 if self._run.has_lost_touch_with(nodes) else _LONGEST_END) or 1
        return code
