"""Whether a run of a batch script is to be ended for a swap, or has ended because of a node."""

from __future__ import annotations

import contextlib
import signal
import time
import traceback
from collections.abc import Callable, Collection, Mapping

from slurm_nvl.job.claims import locked_claims
from slurm_nvl.job.cut_off import errors_so_far, step_never_started
from slurm_nvl.job.handed_over import hand_over
from slurm_nvl.job.keep.client import KeptFolder
from slurm_nvl.job.last_step import LastStep
from slurm_nvl.job.own_run import SLOW_POLL, OwnRun
from slurm_nvl.job.run_files import failed_step_mark, forget_run, own_time
from slurm_nvl.job.script import AGAIN, Script
from slurm_nvl.job.verdict import POLL
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.slurm import stepd
from slurm_nvl.slurm.derived import ExitRecord

_JUST_NOW = 2  # seconds


def see_through(script: Script, watch: Callable[[], ScriptRun]) -> int:
    """Return the script's code, or AGAIN. After an error of ours the script still runs on."""
    try:
        return watch().outcome()
    except Exception:
        traceback.print_exc()
        return script.await_its_end()


class ScriptRun:
    def __init__(
        self, script: Script, run: OwnRun, variables: Mapping[str, str], gone: Collection[str]
    ) -> None:
        """`variables` are the script's, and `gone` the nodes that had left when it was started."""
        self._script, self._run, self._variables = script, run, variables
        self._node, self._known = variables["SLURMD_NODENAME"], set(gone)
        self._working = set(expand(variables["SLURM_JOB_NODELIST"]))
        self._errors_before = errors_so_far()
        self._outlived: dict[str, float] = {}  # the nodes that it has gone on without, and when

    def outcome(self) -> int:
        """Return the script's code once it has ended, or AGAIN if it is to run again."""
        run, code = self._run, self._await_its_end_or_a_swap()
        if kept := KeptFolder.of(run, self._variables):
            kept.stopped(failed=True)
        hurry = run.has_lost_touch_with(self._working)
        if code is None:
            code = self._script.wait(0)  # a script that has just finished must not run again
        if code and step_never_started(run.job, run.slurm, self._script.began, self._errors_before):
            self._script.stop()  # the runner tries again
            forget_run(self._variables)
            return code
        if code is not None and not self._ended_for_a_node(code):
            if self._node != run.job.batch_host:  # there, the TaskEpilog has yet to read them
                forget_run(self._variables)
            return code
        since = run.job.swaps.opened or time.time()
        code = self._script.stop(hurry)
        forget_run(self._variables)
        # Only a script that has handled a signal can have submitted itself again.
        with contextlib.suppress(SlurmError):
            if code != -signal.SIGTERM and hand_over(run.job, run.slurm, since - _JUST_NOW):
                return code
        return AGAIN

    def _await_its_end_or_a_swap(self) -> int | None:
        """Return the script's code, or None if it is to be ended."""
        run, pause = self._run, SLOW_POLL
        while (code := self._script.wait(pause)) is None:
            pause = POLL
            with contextlib.suppress(SlurmError):
                if run.look() and self._must_start_again():
                    break
                checkpoints = run.job.requeueable and set(run.gone) - self._known
                pause = POLL if checkpoints else SLOW_POLL
        return code

    def _must_start_again(self) -> bool:
        """Return whether a swap has hit work that no nvl-srun starts again.

        Other steps on a node of nvl-srun's, such as a monitor or a shell, are only ended.
        """
        run = self._run
        news = set(run.gone) - self._known
        if not (run.job.requeueable and run.must_leave(news)):
            return False
        if self._node in news and self._node != run.job.batch_host:
            return True
        with locked_claims(self._variables) as claims:
            supervised = [claim for claim in claims.live if claim.supervised]
        if news & self._working and not claims.has_supervised:
            return True
        rank_of = run.lineup.rank_of
        ranks = {rank_of.get(node) for claim in supervised for node in claim.nodes}
        # Only the start of the script or of an nvl-srun brings a node its rank's kept files.
        if run.job.marks.keep and not ranks.issuperset(map(rank_of.get, news & self._working)):
            return True
        others = [
            step for step in run.slurm.steps(run.job) if step.is_the_jobs and not step.supervised
        ]
        hit = [step for step in others if step.nodes & news]
        for node in news.intersection(node for step in hit for node in step.nodes):
            if not (rank_of[node] in ranks if node in rank_of else supervised):
                return True
        run.slurm.kill_steps(run.job, [step.number for step in hit])
        self._outlived |= dict.fromkeys(news if hit else news & self._working, time.time())
        self._known |= news
        self._working = set(run.lineup.working)
        return False

    def _ended_for_a_node(self, code: int) -> bool:
        run, now = self._run, time.time()
        run.look_patiently()
        if not (run.goes_on and run.job.requeueable):
            return False
        recently = now - run.config.recovery.fault_grace
        failed = bool(code) or self._last_step_failed_at() > recently
        nodes = set(self._working)
        if failed:  # perhaps of a step that the swap has ended
            nodes.update(node for node, at in self._outlived.items() if at > recently)
        given_up = own_time(failed_step_mark(self._variables)) or 0  # by nvl-srun, after its wait
        ran_for = None if given_up > now - _JUST_NOW else now - self._script.began
        return run.ended_for_a_node(failed, nodes, ran_for)

    def _last_step_failed_at(self) -> float:
        """Return when the last step of a script that exits with 0 has failed, or else 0."""
        try:
            job, settings = self._run.job, self._run.slurm.settings()
        except SlurmError:
            return 0  # and the TaskEpilog looks again
        spool = stepd.spool_of(self._node, settings["SlurmdSpoolDir"])
        own = (each for each in stepd.steps_on(self._node, spool) if str(each[0]) == job.id)
        sockets = {path: step for _, step, path in own if step < stepd.FIRST_SPECIAL_STEP}
        noted = "slurmdbd" not in settings.get("AccountingStorageType", "")
        last = LastStep(self._variables, spool, sockets, noted)
        last.await_reports()
        return last.failed_at(ExitRecord(job.id), int(self._script.began)) or 0
