"""The runner: it starts the batch script of a job that has standbys or a kept folder.

job_submit.lua puts a line before the script's first, so Slurm starts this in its place. The script
is told only of the working nodes. script_run.py decides when it is to run again, for a swap.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from slurm_nvl.files import processes
from slurm_nvl.job.cut_off import errors_so_far
from slurm_nvl.job.keep.client import OwnKeptFolder
from slurm_nvl.job.launch import start_a_moved_script, warm_standbys_up
from slurm_nvl.job.own_run import SLOW_POLL, OwnRun
from slurm_nvl.job.script import AGAIN, RELAYED, Script, become_script, block_signals, in_memory
from slurm_nvl.job.script_run import ScriptRun, see_through
from slurm_nvl.job.srun import end_as
from slurm_nvl.job.variables import for_the_script
from slurm_nvl.model.errors import NvlError, SlurmError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.protocol import KEEP_STEP, WARM_UP_STEP, ScriptOrder
from slurm_nvl.model.swaps import JobStep

# In seconds:
_STEPS_END, _GLANCE = 5, 0.02  # for killed steps to end, and between looks at them
_AWAITED = {*RELAYED, signal.SIGCHLD}


def main() -> None:
    """The arguments are the folders of Slurm's commands, the script's path, and its arguments."""
    block_signals()
    commands, path, *arguments = sys.argv[1:]
    variables = processes.environment_of("self")  # as Python adds to os.environ
    with open(path, "rb") as script:
        text = script.read().partition(b"\n")[2]
    is_slurms = os.path.basename(path) == "slurm_script"
    if not (is_slurms and variables.get("SLURM_TASK_PID") == str(os.getpid())):
        # Someone runs what 'scontrol write batch_script' gave them.
        os.set_inheritable(int((copy := in_memory(text)).rpartition("/")[2]), True)
        become_script([copy, *arguments], variables)
    with open(path, "r+b") as script:  # which is the job's own copy
        script.truncate(script.write(text))
    os.environ["PATH"] = f"{commands}:{os.environ.get('PATH', os.defpath)}"
    try:
        runner = _Runner([path, *arguments], text, variables)
    except NvlError as error:
        said = f"slurm-nvl: this job can use no standbys and no kept folder: {error}"
        print(said, file=sys.stderr, flush=True)
        become_script([path, *arguments], variables)
    code = 1
    try:
        code = runner.run()
    except NvlError as error:
        print(f"slurm-nvl: {error}", file=sys.stderr, flush=True)
    if runner.kept:
        runner.kept.finish(succeeded=not code)
    end_as(code)


class _Runner:
    ending = 0  # no signal ends it: the job's state says whether the run goes on

    def __init__(self, words: Sequence[str], text: bytes, variables: Mapping[str, str]) -> None:
        self._words, self._text, self._variables = words, text, variables
        self._run = OwnRun(variables, self, "slurm-nvl")
        marks = self._run.job.marks
        if not (marks.standby or marks.keep):
            raise NvlError("Slurm does not show that it has either")
        self._restarts = int(variables.get("SLURM_RESTART_COUNT", 0)) + marks.reruns
        self._old_steps: Sequence[JobStep] = ()  # that are killed, and that Slurm still counts
        if marks.standby:
            warm_standbys_up(self._run.lineup.standbys, variables)
        self.kept = OwnKeptFolder.open(self._run, variables, words[0]) if marks.keep else None

    def sleep(self, seconds: float) -> None:
        """Sleep while no script runs. A signal then has no one to go to."""
        signal.sigtimedwait(RELAYED, max(seconds, 0))

    def run(self) -> int:
        """Run the script until it ends for another reason than a swap, and return its code."""
        run, first = self._run, self._restarts
        if not (run.job.marks.standby and run.job.requeueable):
            return self._run_once()
        prepared_for = first
        while not (unreplaced := run.lineup.unreplaced):
            working, gone = self._working(), run.gone
            if not self._prepare(working, again=self._restarts > prepared_for):
                if run.goes_on:
                    continue
                return 1
            prepared_for = self._restarts
            host = run.job.batch_host if run.job.batch_host in working else working[0]
            moved = host != run.job.batch_host
            launched, errors_before = time.time(), errors_so_far()
            code = self._run_on(host, working) if moved else self._run_here(working)
            if code not in (0, AGAIN) and run.is_worth_another_try(launched, errors_before):
                if run.job.requeueable:
                    continue
                return code
            if code and self._restarts > first:
                run.await_the_time_out()
            if not (code == AGAIN or (code and moved)):
                return code
            run.look_patiently()
            news = set(run.gone).difference(gone)
            if not (run.job.requeueable and (news if code == AGAIN else host in news)):
                return code
            self._kill_steps(0 if run.has_lost_touch_with(news) else _STEPS_END)
            run.await_the_time_out()
            if not run.await_cut_off_nodes(working):
                return code
            if not run.old_tasks_end(self._old_steps):
                return run.give_up("the tasks of the old steps do not end")
            self._restarts += 1
            if not run.lineup.unreplaced:
                joined = fold(set(run.lineup.working).difference(working))
                taken = f", {joined} takes its place" if joined else ""
                run.say(f"the job leaves {fold(news)}{taken}, and the script runs again")
        return run.give_up(f"{fold(unreplaced)} failed, and no standby is left in its rack")

    def _run_once(self) -> int:
        """Run a script that no swap starts again."""
        if self._run.job.marks.standby:
            self._run.say("this job may not be requeued, so only nvl-srun can use its standbys")
        if not self.kept:
            become_script(self._words, self._for_the_script(self._working()))
        while not self._prepare(working := self._working(), again=False):
            if not self._run.goes_on:
                return 1
        return self._run_here(working, follows_swaps=False)

    def _prepare(self, working: Sequence[str], again: bool) -> bool:
        """Give each node its rank's kept files. Return False if the job has changed meanwhile."""
        if self.kept and not self.kept.start_script(working, again):
            return False
        while (again or self.kept) and signal.sigtimedwait(RELAYED - {signal.SIGTERM}, 0):
            pass  # these would come before the script has set its handlers
        return True

    def _working(self) -> list[str]:
        """Return the working nodes in Slurm's order, which is that of a plain srun's ranks."""
        held = expand(self._variables["SLURM_JOB_NODELIST"])
        working = set(self._run.lineup.working if self._run.job.marks.standby else held)
        return [node for node in held if node in working]

    def _for_the_script(self, working: Sequence[str]) -> dict[str, str]:
        variables = dict(self._variables)
        if standby := self._run.job.marks.standby:
            variables = for_the_script(variables, working, standby, bool(self._old_steps))
        if self._restarts:
            variables["SLURM_RESTART_COUNT"] = str(self._restarts)
        return variables | (self.kept.variables if self.kept else {})

    def _run_here(self, working: Sequence[str], follows_swaps: bool = True) -> int:
        """Run the script under a parent of its own, and return that parent's code."""
        run, variables = self._run, self._for_the_script(working)
        with contextlib.suppress(OSError):
            os.lseek(0, 0, os.SEEK_SET)
        theirs, ours = os.pipe()
        if not (pid := os.fork()):
            os.close(ours)
            script = Script(self._words, variables, lambda: os.read(theirs, 1))
            if not follows_swaps:
                end_as(script.await_its_end())
            end_as(see_through(script, lambda: ScriptRun(script, run, variables, run.gone)))
        os.close(theirs)

        def poll() -> int | None:
            ended, status = os.waitpid(pid, os.WNOHANG)
            return os.waitstatus_to_exitcode(status) if ended else None

        while (code := _relay_signals(ours, poll, SLOW_POLL)) is None:
            pass
        os.close(ours)
        return code

    def _run_on(self, host: str, working: Sequence[str]) -> int:
        """Run the script in a step there. If that node is to be left, it gets a while to end."""
        run, source = self._run, os.path.realpath("/dev/stdin")
        order = ScriptOrder(
            os.fsdecode(self._text),
            list(self._words[1:]),
            self._for_the_script(working),
            os.environ["PATH"],
            source if os.path.isfile(source) else os.devnull,
            run.gone,
        )
        srun = start_a_moved_script(host, self._variables)
        assert srun.stdin
        with contextlib.suppress(BrokenPipeError):
            srun.stdin.write(f"{json.dumps(order)}\n".encode())
            srun.stdin.flush()
        pipe, kill_at = srun.stdin.fileno(), math.inf
        while True:
            pause = min(SLOW_POLL, kill_at - time.monotonic())
            if (code := _relay_signals(pipe, srun.poll, pause)) is not None:
                break
            if time.monotonic() >= kill_at:
                srun.kill()
                srun.wait()
            elif math.isinf(kill_at) and run.look() and run.must_leave([host]):
                kill_at = time.monotonic() + (0 if run.has_lost_touch_with([host]) else _STEPS_END)
        with contextlib.suppress(BrokenPipeError):
            srun.stdin.close()
        return code

    def _kill_steps(self, patience: float) -> None:
        """Kill the job's steps, and wait up to `patience` seconds for them to end."""
        run, killed, deadline = self._run, set[int](), time.monotonic() + patience
        while steps := [step for step in run.steps() if step.name not in (WARM_UP_STEP, KEEP_STEP)]:
            with contextlib.suppress(SlurmError):
                run.slurm.kill_steps(run.job, {step.number for step in steps} - killed)
                killed.update(step.number for step in steps)
            if time.monotonic() >= deadline:
                break
            time.sleep(_GLANCE)
        self._old_steps = steps


def _relay_signals(pipe: int, poll: Callable[[], int | None], seconds: float) -> int | None:
    """Write each signal's number to the pipe. Return a code once `poll` has one.

    Return None after `seconds`, or at SIGURG.
    """
    deadline = time.monotonic() + seconds
    while (code := poll()) is None:
        taken = signal.sigtimedwait(_AWAITED, max(deadline - time.monotonic(), 0))
        if taken and taken.si_signo in RELAYED:
            with contextlib.suppress(BrokenPipeError):
                os.write(pipe, bytes([taken.si_signo]))
        if not taken or taken.si_signo == signal.SIGURG:
            return None
    return code


if __name__ == "__main__":
    main()
