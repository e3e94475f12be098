"""Taking slurm-nvl off a site, in two rounds with a reconfigure between them.

Slurm drains every node whose epilog is missing, so the first round only puts the site's own files
back. The second deletes ours, once the controller shows that it no longer uses them.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from slurm_nvl.daemon.lock import exclusive
from slurm_nvl.files.places import SHIPPED_CONFIG
from slurm_nvl.files.text import file_errors
from slurm_nvl.model.errors import FileError, NvlError
from slurm_nvl.model.guard import GUARD
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.reports import without_report
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import LAST_SPARES, PAUSE, SPARES, Snapshot
from slurm_nvl.policy.spares.steering import own_weights
from slurm_nvl.site import conf_block, generated, hooks
from slurm_nvl.site.changes import Change, removing, restoring
from slurm_nvl.site.earlier_topology import misfit
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.conf import read_slurm_conf
from slurm_nvl.submit import plugins
from slurm_nvl.submit.policy import STORED_SUFFIX
from slurm_nvl.topology import render, store
from slurm_nvl.topology.apply import sole_writer

_STATE_FILE = re.compile(r"(journal\.sqlite|hook\.log|heartbeat|\w+\.json|nvl\.yaml)([.-].*)?")
_OUR_SCRIPT = re.compile("|".join(rf"\bnvl-{re.escape(name)}" for name in generated.SCRIPTS))


class Removal:
    def __init__(
        self,
        folder: Path,
        config: Config,
        config_path: Path,
        slurm: Backend,
        keep_topology: bool,
    ) -> None:
        self._folder, self._config_path, self._slurm = folder, config_path, slurm
        self._state, self._keep_topology = Path(config.daemon.state_dir), keep_topology

    def run(
        self, purge: bool, approve: Callable[[list[Change], list[str]], bool]
    ) -> tuple[list[str], bool]:
        """Run whichever round is due. Return its messages, and whether it was the last."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(sole_writer(self._folder, lambda _: None))
            turn = time.monotonic() + 3
            if self._state.exists() and not stack.enter_context(
                exclusive(self._state, lambda: time.monotonic() < turn)
            ):
                raise NvlError("the daemon is running: stop it, and its cron entry, first")
            snapshot = self._slurm.snapshot()
            if fences := [*snapshot.reservations.fences, *snapshot.reservations.moves]:
                raise NvlError(
                    f"job {fences[0]} is being restarted: finish with 'slurm-nvl daemon --once'"
                )
            topology, notes = self._earlier_topology()
            changes = self._first_round() + topology
            last = not changes
            if last:
                self._check_unused()
                changes = [*self._in_slurm(snapshot), *self._our_files(purge)]
                if drained := [n.name for n in snapshot.nodes.values() if n.drained_by_us]:
                    notes.append(f"{brief(drained)} stay drained: repair and resume them")
            if not approve(changes, notes):
                return [], last
            return [message for change in changes for message in change.make()], last

    def _first_round(self) -> list[Change]:
        folder, changes = self._folder, conf_block.removing(self._folder)
        lines = conf_block.lines_left(folder)
        for line in lines:
            if any(map(_OUR_SCRIPT.search, line.values.values())):
                problem = (
                    "this line runs a script of ours: remove it, and the others that init gave"
                )
                raise FileError(line.path, problem, line.number)
        if folder / SHIPPED_CONFIG in conf_block.includes_left(folder):
            problem = f"Slurm would not start without {SHIPPED_CONFIG}: remove its Include line"
            raise FileError(folder / "slurm.conf", problem)
        for key, name in plugins.PLUGINS.items():
            path, kept = folder / f"{name}.lua", folder / f"{name}.site.lua"
            asking = [line for line in lines if "lua" in line.values.get(key.lower(), "")]
            if generated.is_ours(path) and kept.exists():
                changes.append(restoring(kept, path))
            elif generated.is_ours(path) and asking:
                problem = f"Slurm would not start without {path.name}: take lua out of {key}"
                raise FileError(asking[-1].path, problem, asking[-1].number)
        return changes

    def _earlier_topology(self) -> tuple[list[Change], list[str]]:
        """Return the changes that restore the site's topology, and notes if it no longer fits."""
        folder, changes, notes = self._folder, list[Change](), list[str]()
        lines = conf_block.lines_left(folder)
        wants_blocks = any("block" in line.values.get("topologyplugin", "") for line in lines)
        for name in () if self._keep_topology else (store.CONF, store.YAML):
            sites = [path for path in self._backups(name) if not _is_generated(path)]
            old = store.content(sites[-1]).lower() if sites else b""
            # With the block plugin still asked for, a tree would keep the controller from starting.
            if not (old and (b"block" in old or not wants_blocks) and _is_generated(folder / name)):
                continue
            ours = store.TopologyFile(folder / name)
            why = misfit(sites[-1], ours, read_slurm_conf(folder).nodes)
            if why and wants_blocks:
                notes.append(f"{name} stays as it is, since your {sites[-1].name} {why}")
                continue
            if why:
                notes.append(f"your earlier {name} {why}: mend it before you reconfigure")
            changes.append(restoring(sites[-1], folder / name))
        return changes, notes

    def _backups(self, name: str) -> list[Path]:
        found = sorted(store.backups(self._folder), key=lambda backup: backup[0])
        return [path for _, path, file in found if file.path.name == name]

    def _check_unused(self) -> None:
        live = self._slurm.settings()
        ours = [
            k for k, n in plugins.PLUGINS.items() if generated.is_ours(self._folder / f"{n}.lua")
        ]
        used = [key for key, value in live.items() if _OUR_SCRIPT.search(value)]
        if used := used + [key for key in ours if "lua" in live.get(key, "")]:
            raise NvlError(
                f"the controller still has our {', '.join(used)}: copy {self._folder} to every "
                "node, run 'scontrol reconfigure', and then run this again"
            )

    def _in_slurm(self, snapshot: Snapshot) -> list[Change]:
        slurm, reservations, changes = self._slurm, snapshot.reservations, list[Change]()

        def add(summary: str, call: Callable[[], None]) -> None:
            def make() -> list[str]:
                call()
                return [f"done: {summary}"]

            changes.append(Change(summary, make))

        for job in snapshot.jobs.values():
            if job.reservation == SPARES and (job.on_nodes or job.state == "PENDING"):
                take_out = partial(slurm.update_job, job, reservation="")
                add(f"take job {job.handle} out of {SPARES}", take_out)
        if reservations.spares:
            add(f"delete the reservation {SPARES}", slurm.delete_spares)
        if reservations.last_spares:
            add(f"delete the reservation {LAST_SPARES}", partial(slurm.delete_spares, LAST_SPARES))
        for step in own_weights(snapshot.nodes.values()):
            restore = partial(slurm.set_weight, step.nodes, step.weight)
            add(f"give {brief(step.nodes)} their own weight back", restore)
        if reservations.guard:
            add(f"delete the reservation {GUARD}", slurm.delete_guard)
        if reservations.pause is not None:
            add(f"delete the reservation {PAUSE}", slurm.unpause)
        for closure in reservations.closed.values():
            add(f"open rack {closure.rack}", partial(slurm.delete_closure, closure))
        for node in snapshot.nodes.values():
            if (comment := without_report(node.comment)) != node.comment:
                clear = partial(slurm.set_node_comment, node.name, comment)
                add(f"clear the health report from the Comment of {node.name}", clear)
        return changes

    def _our_files(self, purge: bool) -> list[Change]:
        folder, config = self._folder, self._config_path
        paths = [folder / f"{name}.lua" for name in plugins.PLUGINS.values()]
        paths = list(filter(generated.is_ours, paths))
        paths += [generated.script(folder, name) for name in generated.SCRIPTS]
        services = folder / generated.SERVICES
        paths += [*(services / name for name in (*hooks.SERVICES, *generated.MONITORING)), services]
        paths += [config.with_name(config.name + STORED_SUFFIX), folder / SHIPPED_CONFIG]
        in_use = self._keep_topology or self._slurm.setting("TopologyPlugin").endswith("block")
        for name in (store.CONF, store.YAML):
            copies = [*self._backups(name), folder / f"{name}.undone"]
            paths += [path for path in copies if _is_generated(path) or not store.content(path)]
            if _is_generated(folder / name) and not in_use:
                paths.append(folder / name)
        if not purge:
            changes = [removing(path) for path in paths if path.exists()]
            if config.exists():
                changes.append(_putting_away(config, self._state))
            return changes
        state = sorted(self._state.iterdir()) if self._state.exists() else []
        paths += [
            config,
            *(path for path in state if _STATE_FILE.fullmatch(path.name)),
            self._state,
        ]
        return [removing(path) for path in paths if path.exists()]


def _is_generated(path: Path) -> bool:
    return store.content(path).startswith(render.HEADER.encode())


def _putting_away(config: Path, state: Path) -> Change:
    def make() -> list[str]:
        with file_errors(state, "write"):
            state.mkdir(0o700, parents=True, exist_ok=True)
            shutil.move(config, state / "nvl.yaml")
        return [f"kept the config and the journal in {state}; --purge deletes them"]

    return Change(f"move {config} to {state}", make)
