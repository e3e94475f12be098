"""Changing a running cluster's topology: write, reconfigure, read back, and undo on failure."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.files.lock import locked_folder
from slurm_nvl.files.text import file_errors
from slurm_nvl.model.errors import FileError, SlurmError, TopologyError
from slurm_nvl.model.racks import Inventory, Topology
from slurm_nvl.model.settings import Config
from slurm_nvl.topology import diff, lint, render, store
from slurm_nvl.topology.cluster import Cluster
from slurm_nvl.topology.store import TopologyFile

PATIENCE = 120  # seconds, for another run to end and for the controller to answer again

Say = Callable[[str], None]


@dataclass
class Outcome:
    path: Path
    writes: bool = False
    reconfigures: bool = False
    changes: list[str] = field(default_factory=list)
    jobs: dict[str, str] = field(default_factory=dict)  # running ones: the nodes that change block
    backup: Path | None = None


@contextlib.contextmanager
def sole_writer(folder: Path, say: Say) -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE
    with contextlib.ExitStack() as stack:
        with file_errors(folder, "open"):
            locked = stack.enter_context(locked_folder(folder, lambda: False))
            if not locked:
                say("waiting for another run to finish with the topology")
                waiting = locked_folder(folder, lambda: time.monotonic() < deadline)
                locked = stack.enter_context(waiting)
        if not locked:
            raise TopologyError(f"another run has held {folder} for {PATIENCE} s: try again later")
        yield


class Installer:
    def __init__(
        self, cluster: Cluster, say: Say, force: bool = False, dry_run: bool = False
    ) -> None:
        self._cluster, self._say, self._force, self._dry_run = cluster, say, force, dry_run

    def apply(self, inventory: Inventory, config: Config, form: str | None = None) -> Outcome:
        cluster = self._cluster
        with self._locked():
            file = store.to_write(cluster.folder, cluster.version, form)
            wanted, findings = cluster.propose(inventory, config)
            if not (file.is_yaml or cluster.conf.has_blocks):
                problem = (
                    "Slurm would not read blocks: add TopologyPlugin=topology/block to slurm.conf"
                )
                findings.append(lint.Finding(lint.Level.ERROR, problem))
            if not file.is_yaml and (cluster.folder / store.YAML).exists():
                findings.append(lint.warning(f"from Slurm 25.05 on, {store.YAML} will shadow this"))
            data = store.content(file.path) if _already_has(file, wanted) else file.render(wanted)
            outcome = self._change(file, data, wanted, findings)
            if outcome.writes and not self._dry_run:
                outcome.backup = file.commit()
            return outcome

    def rollback(self) -> Outcome:
        """Restore the topology before the last change. Each call goes one further back."""
        with self._locked():
            last = store.last_backup(self._cluster.folder)
            if last is None:
                raise TopologyError(f"{self._cluster.folder} has no earlier topology to go back to")
            file, backup = last
            wanted = file.topology(backup)
            if not wanted.blocks:
                raise FileError(
                    backup, "it has no blocks to go back to: apply an inventory instead"
                )
            outcome = self._change(
                file, store.content(backup), wanted, self._cluster.findings(wanted)
            )
            if not self._dry_run:
                if not outcome.writes:
                    file.begin(store.content(backup))
                outcome.backup = file.commit_rollback(backup)
            return outcome

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if self._dry_run:
            yield
            return
        with sole_writer(self._cluster.folder, self._say):
            for name in (store.CONF, store.YAML):
                if (file := TopologyFile(self._cluster.folder / name)).pending.exists():
                    self._settle(file)
            yield

    def _settle(self, file: TopologyFile) -> None:
        """Clean up after a killed run: keep its file if the controller has loaded it, else undo."""
        try:
            taken = not diff.changes(self._cluster.slurm.topology(), file.topology())
        except (SlurmError, FileError):
            taken = False
        last = store.last_backup(self._cluster.folder)
        if not taken:
            file.abort()
        elif last and last[0] == file and store.content(last[1]) == store.content(file.path):
            file.commit_rollback(last[1])
        else:
            file.commit()
        self._say(f"{'finished' if taken else 'undid'} an interrupted change of {file.path}")

    def _change(
        self, file: TopologyFile, data: bytes, wanted: Topology, findings: list[lint.Finding]
    ) -> Outcome:
        """Write the file and have the controller load it. The caller then commits the file."""
        live = self._cluster.live
        changes = diff.changes(live, wanted)
        for text in lint.enforce(findings, self._force):
            self._say(f"warning: {text}")
        jobs = diff.touched(self._cluster.running, live, wanted)
        outcome = Outcome(file.path, data != store.content(file.path), bool(changes), changes, jobs)
        if self._dry_run:
            return outcome
        try:
            if outcome.writes:
                # slurmctld does not start without a topology file. If the file is missing, the
                # copy to undo to is made from the blocks that the controller is running with.
                lost = live.blocks and not file.is_yaml
                file.begin(data, render.render_conf(live).encode() if lost else b"")
            if outcome.reconfigures:
                self._load(wanted)
        except BaseException as error:
            if not file.pending.exists():
                raise
            state = self._undo(file, live)
            if isinstance(error, (SlurmError, TopologyError)):
                raise TopologyError(f"{error}. {state}") from None
            self._say(state)
            raise
        return outcome

    def _undo(self, file: TopologyFile, live: Topology) -> str:
        undone = file.abort()
        said = f"The old {file.path} is back, and the new one is kept as {undone.name}"
        try:
            if diff.changes(self._read_back(), live):
                self._load(file.topology())
        except (SlurmError, TopologyError, FileError) as error:
            return f"{said}, but the controller has not gone back ({error}): restart slurmctld"
        return f"{said}; the controller runs as before"

    def _load(self, wanted: Topology) -> None:
        self._say("reconfiguring Slurm")
        try:
            self._cluster.slurm.reconfigure()
            failure = None
        except SlurmError as error:  # perhaps only a timeout: the blocks read back decide
            failure = f"the controller did not reconfigure ({error}): slurmctld's log says why"
        if left := diff.changes(self._read_back(), wanted):
            disagreement = (
                f"the controller has other blocks than the file (it has yet to {left[0]})"
            )
            raise TopologyError(failure or f"{disagreement}: check --slurm-dir and slurm.conf")

    def _read_back(self) -> Topology:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return self._cluster.slurm.topology()
            except SlurmError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)


def _already_has(file: TopologyFile, wanted: Topology) -> bool:
    try:
        return file.path.exists() and file.topology() == wanted
    except FileError:
        return False
