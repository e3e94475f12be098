"""A kept folder as the runner and nvl-srun see it: they tell its coordinator of their work."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from slurm_nvl.job.own_run import OwnRun
from slurm_nvl.job.watched import text_hints
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.keep_protocol import Finish, Message, Start, Started, Stopped, decode
from slurm_nvl.model.keep_record import KEEP_VARIABLE, RECORD_VARIABLE, Address
from slurm_nvl.model.watch import kept_under

# In seconds:
_GLANCE, _LOOK = 0.1, 2  # between looks for an answer, and at the job meanwhile
_LONGEST_END = 60


class _JobChanged(Exception):
    """The run is over, or has lost a node."""


class KeptFolder:
    def __init__(self, run: OwnRun, address: Address, secret: str) -> None:
        self._run, self._address, self._secret = run, address, secret

    @staticmethod
    def of(run: OwnRun, variables: Mapping[str, str]) -> KeptFolder | None:
        """Return the kept folder of the script that has these variables, if it has one."""
        if not variables.get(KEEP_VARIABLE):
            return None
        from slurm_nvl.job.keep.record_file import read_record  # most jobs need none of this

        record = read_record(variables.get(RECORD_VARIABLE, ""))
        return KeptFolder(run, *((record.coordinator, record.secret) if record else (("", 0), "")))

    def start_step(self, nodes: Sequence[str], ranks: Sequence[int], again: bool) -> bool | None:
        """Return whether the step may start, or None if the job has changed meanwhile."""
        try:
            answer = self._ask(Start(list(nodes), list(ranks), again, path_is_fixed=True))
        except _JobChanged:
            return None
        # With no coordinator, the folders are right for as long as no node has changed.
        return answer.whole if isinstance(answer, Started) else not (again or self._run.gone)

    def stopped(self, failed: bool) -> None:
        """Say that the work has ended. This waits while a save at its checkpoint signal is kept."""
        with contextlib.suppress(_JobChanged):
            self._ask(Stopped(failed, has_a_signal=bool(self._run.job.marks.signal)))

    def _ask(self, request: Message) -> Message | None:
        """Return the answer, if there is one. Raise _JobChanged if it is no longer needed."""
        from slurm_nvl.job.keep import connections

        run, gone, glances = self._run, self._run.gone, 0
        with (
            contextlib.suppress(OSError),
            connections.ask(self._address, self._secret, request) as connection,
        ):
            while not connection.poll(_GLANCE):
                glances += 1
                is_due = glances % round(_LOOK / _GLANCE) == 0
                if is_due and run.look() and (run.gone != gone or not run.goes_on):
                    raise _JobChanged
            return decode(connections.receive(connection))
        return None


class OwnKeptFolder(KeptFolder):
    """The runner's, which starts the coordinator. That ends when its input is closed."""

    def __init__(self, run: OwnRun, variables: Mapping[str, str], under: str) -> None:
        program = [sys.executable, "-I", "-m", "slurm_nvl.job.keep.coordinator"]
        self._coordinator = subprocess.Popen(
            [*program, under, run.job.handle],
            env={**variables, "PATH": os.environ["PATH"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._coordinator.stdout
        record, host, port, secret = json.loads(self._coordinator.stdout.readline())
        super().__init__(run, (host, port), secret)
        self.variables = {RECORD_VARIABLE: record}  # for the script

    @classmethod
    def open(cls, run: OwnRun, variables: Mapping[str, str], script: str) -> OwnKeptFolder | None:
        """Return None, and say why, if the job cannot have one. `script` is a path."""
        try:
            if not (under := kept_under(text_hints(variables, script))):
                raise UsageError("--export has left NVL_KEEP out: use a #NVL line")
            return cls(run, variables, under)
        except (UsageError, OSError, ValueError) as error:
            run.say(f"this job has no kept folder: {error}")
            return None

    def start_script(self, nodes: Sequence[str], again: bool) -> bool:
        """Set the script's `variables`. Return False if the job has changed meanwhile."""
        request = Start(list(nodes), list(range(len(nodes))), again, path_is_fixed=False)
        try:
            answer = self._ask(request)
        except _JobChanged:
            return False
        self.variables.pop(KEEP_VARIABLE, None)
        if not isinstance(answer, Started):
            self._run.say("this job has no kept folder, as the process that manages it has ended")
        elif answer.path:
            self.variables[KEEP_VARIABLE] = answer.path
        return True

    def finish(self, succeeded: bool) -> None:
        self.stopped(failed=True)
        with contextlib.suppress(_JobChanged, subprocess.TimeoutExpired):
            self._ask(Finish(succeeded))
            self._coordinator.wait(_LONGEST_END)
