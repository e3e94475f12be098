"""The keepers' step as the coordinator sees it: orders go to its input, and reports come back."""

from __future__ import annotations

import contextlib
import queue
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence

from slurm_nvl.job.launch import start_keepers
from slurm_nvl.model.keep_protocol import Message, Quit, decode, encode

_ENDS_WITHIN, _NODES_A_SECOND = 0.5, 500  # for the step's end, which a dead node would hold up


class Keepers:
    def __init__(
        self,
        nodes: Sequence[str],
        variables: Mapping[str, str],
        hear: Callable[[Keepers, Message | None], None],
    ) -> None:
        """Start the step. `hear` gets each report in a thread, and None when the step has ended."""
        self.nodes, self.last_words = list(nodes), "it has ended"  # of srun or a keeper
        self._srun = start_keepers(nodes, variables)
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(hear,), daemon=True).start()

    def order(self, order: Message) -> None:
        """Send it to every keeper. This never waits, though a dead node can hold the input up."""
        self._orders.put(order)

    def end(self, succeeded: bool = False) -> None:
        self.order(Quit(succeeded))
        try:
            self._srun.wait(_ENDS_WITHIN + len(self.nodes) / _NODES_A_SECOND)
        except subprocess.TimeoutExpired:
            self._srun.kill()
            self._srun.wait()

    def _write(self) -> None:
        assert self._srun.stdin
        with contextlib.suppress(OSError), self._srun.stdin as pipe:
            order = None
            while not isinstance(order, Quit):
                pipe.write(encode(order := self._orders.get()))
                pipe.flush()

    def _read(self, hear: Callable[[Keepers, Message | None], None]) -> None:
        assert self._srun.stdout
        with self._srun.stdout as pipe:
            for line in pipe:
                if (report := decode(line)) is None:
                    self.last_words = line.decode(errors="replace").strip()
                else:
                    hear(self, report)
        hear(self, None)
