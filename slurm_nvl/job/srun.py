"""The supervisor's srun: its life is tied to the supervisor's, whose signals it gets."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from slurm_nvl.model.errors import SlurmError

_ENDING = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = {*_ENDING, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_FORWARDED, signal.SIGCHLD, signal.SIGURG}
_FROM_THE_KERNEL = 0x80  # the si_code of a terminal's signal
_PR_SET_PDEATHSIG = 1


class Signals:
    """Blocks the signals that matter, so that they are taken one by one and interrupt nothing."""

    def __init__(self) -> None:
        self._usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.ending = 0  # the signal that has told the supervisor to end, if any has

    def unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._usual_mask)

    def sleep(self, seconds: float) -> None:
        """Sleep while no srun runs, noting any signal to end. The daemon's SIGURG cuts it short."""
        taken = signal.sigtimedwait(_AWAITED, max(seconds, 0))
        if taken and taken.si_signo in {*_ENDING, signal.SIGINT}:
            self.ending = taken.si_signo


class Srun:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], signals: Signals
    ) -> None:
        self._signals = signals
        self.interrupted = 0.0  # when it last had SIGINT, of which it takes two to end it
        self.ended_by_itself = True  # and so has seen its tasks end
        # It must share our process group to read a terminal. Else it has its own, so that a signal
        # to the script's whole group reaches it once.
        self._shares_group = os.isatty(0)
        prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

        def prepare() -> None:
            if not self._shares_group:
                os.setpgid(0, 0)
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            signals.unblock()
            if os.getppid() != parent:
                os._exit(1)

        try:
            self._process = subprocess.Popen(
                command, env=environment, preexec_fn=prepare, close_fds=False
            )
        except OSError as error:
            raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None

    def wait(self, seconds: float) -> int | None:
        """Forward signals, and return srun's code, or None after `seconds` or at SIGURG."""
        deadline = time.monotonic() + seconds
        while (code := self._process.poll()) is None:
            taken = signal.sigtimedwait(_AWAITED, max(deadline - time.monotonic(), 0))
            if taken is None or taken.si_signo == signal.SIGURG:
                return None
            if taken.si_signo in _ENDING:
                self._signals.ending = taken.si_signo
            elif taken.si_signo == signal.SIGINT:
                self.interrupted = time.monotonic()
            has_it_too = self._shares_group and taken.si_code == _FROM_THE_KERNEL
            if taken.si_signo in _FORWARDED and not has_it_too:
                self._process.send_signal(taken.si_signo)
        return code

    def end(self, seconds: float) -> int:
        """Have srun kill its tasks, and kill it after `seconds`: it waits 30 s for a dead node."""
        self._process.terminate()
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if (code := self.wait(left)) is not None:
                return code
        self.ended_by_itself = False
        self._process.kill()
        return self._process.wait()


def end_as(code: int) -> NoReturn:
    """Exit as the process with this return code did: with its status, or by its signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or our core would replace its own
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    sys.exit(code)
