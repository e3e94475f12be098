"""One run of a batch script as a process, which gets the signals that are meant for it.

Slurm signals the runner, and the runner sends the number of each signal down a pipe to the script's
parent, in which this runs. Slurm sends some signals to a whole process group or tree, and then the
script has had it already. So has its parent, which is how that tells the two cases apart.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from slurm_nvl.files import processes

# The status of a script's parent if the script is to run again. A step that is killed has it too.
AGAIN = 128 + signal.SIGKILL

_NOT_RELAYED = {signal.SIGCHLD, signal.SIGPIPE, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
RELAYED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, *_NOT_RELAYED}
_WAKING = {signal.SIGCHLD, signal.SIGURG}
_PR_SET_CHILD_SUBREAPER = 36
# In seconds:
_SPREAD = 0.05  # within which Slurm has signalled all of a tree
_SAME_END = 2  # within which a second SIGTERM is the first one, by another way
_SRUN_ENDS = 1  # after SIGTERM
_KILL_WAIT = 30  # from SIGTERM to SIGKILL, as by Slurm's default


def block_signals() -> None:
    """Have every signal wait until it is asked for."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def become_script(words: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replace this process by the script, with its signals as Slurm would have left them."""
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execve(words[0], list(words), {**variables, "SLURM_TASK_PID": str(os.getpid())})
    except OSError as error:
        print(f"slurm-nvl: cannot run {words[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(error.errno or 1)  # as slurmstepd does


def in_memory(text: bytes) -> str:
    """Return the path of a file that has this text, and lasts as long as this process."""
    with open(os.memfd_create("slurm_script"), "wb") as file:
        file.write(text)
        # Linux runs no file that is open for writing.
        kept = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
    return f"/proc/{os.getpid()}/fd/{kept}"


class Script:
    ending = 0  # no signal ends its parent: the job's state says whether the run goes on

    def __init__(
        self, words: Sequence[str], variables: Mapping[str, str], relayed: Callable[[], bytes]
    ) -> None:
        """Start the script. `relayed` returns a byte for each signal, and none at the end."""
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that `stop` finds its orphans
        self.began, self._code, self._terminated = time.time(), list[int](), -math.inf
        self._abandoned = False
        if not (pid := os.fork()):
            become_script(words, variables)
        self._pid = pid
        threading.Thread(target=self._pass_signals_on, args=(relayed,), daemon=True).start()

    def sleep(self, seconds: float) -> None:
        signal.sigtimedwait({signal.SIGURG}, max(seconds, 0))

    def wait(self, seconds: float) -> int | None:
        """Return the script's code, or None after `seconds` or at SIGURG."""
        deadline = time.monotonic() + seconds
        while self._reap() and not self._code:
            if self._abandoned:
                return self.stop()
            taken = signal.sigtimedwait(_WAKING, max(deadline - time.monotonic(), 0))
            if taken is None or (taken.si_signo == signal.SIGURG and not self._abandoned):
                return None
        return self._code[0]

    def await_its_end(self) -> int:
        while (code := self.wait(_KILL_WAIT)) is None:
            pass
        return code

    def stop(self, hurry: bool = False) -> int:
        """End the script and all that it has started, as a requeue would, and return its code.

        With `hurry` no srun is waited for, as one would itself wait for a dead node.
        """
        began = time.monotonic()
        started = processes.descendants_of([os.getpid()])  # the script first, or it would go on
        _send(started, signal.SIGTERM)
        _send((pid for pid in started if processes.stat_of(pid)[:1] == ["T"]), signal.SIGCONT)
        while self._reap():
            if (waited := time.monotonic() - began) >= (_SPREAD if hurry else _SRUN_ENDS):
                left = processes.descendants_of([os.getpid()])
                if not self._code and waited < _KILL_WAIT:
                    left = [pid for pid in left if processes.read(pid, "comm") == b"srun\n"]
                _send(left, signal.SIGKILL)
            if waited > 2 * _KILL_WAIT:  # a process is stuck in the kernel
                break
            signal.sigtimedwait({signal.SIGCHLD}, _SPREAD)
        return self._code[0] if self._code else -signal.SIGKILL

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any are left."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._code.append(os.waitstatus_to_exitcode(ended[1]))
            return True
        return False

    def _pass_signals_on(self, relayed: Callable[[], bytes]) -> None:
        while byte := relayed():
            if (number := byte[0]) == signal.SIGURG:
                # The daemon's is for each nvl-srun too, and a moved script's get it only from us.
                _send([os.getpid(), *processes.descendants_of([os.getpid()])], number)
                continue
            if signal.sigtimedwait({number}, _SPREAD):
                continue
            if number == signal.SIGTERM:
                if time.monotonic() < self._terminated + _SAME_END:
                    continue
                self._terminated = time.monotonic()
            _send([] if self._code else [self._pid], number)
        self._abandoned = True
        os.kill(os.getpid(), signal.SIGURG)


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
