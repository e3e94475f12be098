"""Every assumption that slurm-nvl makes of a cluster, checked from the controller."""

from __future__ import annotations

import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import slurm_nvl
from slurm_nvl.daemon.installed import lease_of
from slurm_nvl.daemon.loop import HEARTBEAT_NAME
from slurm_nvl.daemon.state import lack_of_space
from slurm_nvl.files.places import SHIPPED_CONFIG
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import NvlError, SlurmError
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.site import conf_block, configless, generated, hooks, node_check
from slurm_nvl.slurm import accounting_jam
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.commands import installed_version, require_supported
from slurm_nvl.slurm.conf import read_controllers, read_slurm_conf
from slurm_nvl.slurm.pyslurm_backend import PyslurmBackend
from slurm_nvl.submit import plugins
from slurm_nvl.topology import store
from slurm_nvl.topology.discover import grouped, remote_shells

OK, WARNING, FAILURE = "ok", "warning", "failure"
IMEX_CONFIG = Path("/etc/nvidia-imex/config.cfg")

_UNIT = Path("/etc/systemd/system/slurm-nvl.service")
_QUIET_SECONDS = 150  # the longest gap between two passes: cron's period, plus a margin
_AND_RECONFIGURE = "in slurm.conf, and run 'scontrol reconfigure'"


class Check(NamedTuple):
    name: str
    status: str
    found: str
    fix: str = ""


def _check(name: str, good: object, found: str, fix: str, otherwise: str = FAILURE) -> Check:
    return Check(name, OK, found) if good else Check(name, otherwise, found, fix)


def examine(
    folder: Path, config: Config, config_path: Path, slurm: Backend, nodes: bool = False
) -> Iterator[Check]:
    """Yield every check. A part that cannot be read fails, and the others are still checked.

    With `nodes`, each compute node is asked too, through topology.remote_shell.
    """
    try:
        require_supported(version := installed_version())
        yield Check("version", OK, f"Slurm {'.'.join(f'{part:02}' for part in version[:2])}")
        doctor = _Doctor(folder.absolute(), config, config_path, slurm, version)
    except NvlError as error:
        fix = "have Slurm 24.11 or later on PATH, its controller up, and slurm.conf readable"
        yield Check("slurm", FAILURE, str(error), fix)
        return
    parts = [doctor.settings, doctor.files, doctor.privileges, doctor.topology, doctor.daemon]
    parts[1:1] = doctor.controllers, doctor.accounting
    for part in [*parts, doctor.nodes] if nodes else parts:
        try:
            yield from part()
        except (NvlError, OSError) as error:
            yield Check(part.__name__, FAILURE, str(error), "run this as root, on the controller")


class _Doctor:
    def __init__(
        self,
        folder: Path,
        config: Config,
        config_path: Path,
        slurm: Backend,
        version: tuple[int, ...],
    ) -> None:
        self.folder, self.config, self.config_path = folder, config, config_path
        self.slurm, self.version = slurm, version
        self.live, self.conf = slurm.settings(), read_slurm_conf(folder)
        self.snapshot: Snapshot = slurm.snapshot()
        self.user = generated.slurm_user(self.conf)
        self.configless = configless.applies(config, self.conf)

    def _setting(self, key: str, pattern: str, wanted: str, why: str, otherwise: str) -> Check:
        value = self.live.get(key, "")
        fix = f"{why}: have {key}={wanted} {_AND_RECONFIGURE}"
        return _check(
            key,
            re.search(pattern, value),
            "not set" if value in ("", "(null)") else value,
            fix,
            otherwise,
        )

    def settings(self) -> Iterator[Check]:
        controller = self.live.get("SLURM_VERSION", "")
        same = tuple(map(int, re.findall(r"\d+", controller)[:2])) == self.version[:2]
        yield _check(
            "controller", same, controller, "install the same release of its commands here"
        )
        scripts = generated.hook_settings(self.folder, self.configless)
        for key, wanted, why in (
            ("SelectType", "select/cons_tres", "blocks need it"),
            ("TopologyPlugin", "topology/block", "Slurm knows no racks"),
            *((key, "lua", "jobs get no segments") for key in plugins.PLUGINS),
            *((key, path, "a job that fails may lose its racks") for key, path in scripts),
        ):
            # A path before a hook's name would keep configless Slurm from sending it.
            whole = r"(?<!\S)" if key == "Epilog" else ""
            yield self._setting(key, whole + re.escape(wanted), wanted, why, FAILURE)
        for key, pattern, wanted, why in (
            ("JobRequeue", "1", "1", "only jobs that ask for --requeue are restarted"),
            ("JobFileAppend", "1", "1", "a restart overwrites its job's output"),
            (
                "SchedulerParameters",
                r"batch_sched_delay=[01]\b",
                "batch_sched_delay=1",
                "a restart takes up to 3 s longer",
            ),
            (
                "ProctrackType",
                "cgroup",
                "proctrack/cgroup",
                "unless an epilog ends it, a requeued job's srun can live on and kill the new step",
            ),
            (
                "SwitchType",
                "nvidia_imex",
                "switch/nvidia_imex",
                "unless a prolog gives them one, jobs have no IMEX channel for NVLink across nodes",
            ),
        ):
            yield self._setting(key, pattern, wanted, why, WARNING)
        wait, stuck = self.live.get("KillWait", "0"), self.config.recovery.stuck_after
        fix = (
            f"a node could be set down while it ends a job: raise recovery.stuck_after ({stuck:g})"
        )
        yield _check("KillWait", int(wait.split()[0]) < stuck, wait, fix, WARNING)
        if IMEX_CONFIG.exists():
            answers = re.search(r"^IMEX_CMD_ENABLED=1\b", read_text(IMEX_CONFIG), re.M)
            fix = f"the imex probe gets no answer: set IMEX_CMD_ENABLED=1 in {IMEX_CONFIG}"
            yield _check(
                "IMEX", answers, f"commands are {'on' if answers else 'off'}", fix, WARNING
            )

    def controllers(self) -> Iterator[Check]:
        """Check stepmgr, EpilogSlurmctld and failover, each only on a site that has it."""
        if "enable_stepmgr" in self.live.get("SlurmctldParameters", ""):
            fix = "if a job's first node dies, its restart waits about 70 s for the old steps"
            yield Check("stepmgr", WARNING, "enabled", f"{fix}: nothing else is affected")
        ours = generated.script(self.folder, hooks.CONTROLLER_HOOK)
        epilogs = self.live.get("EpilogSlurmctld", "").replace(",", " ").split()
        if str(ours) in epilogs:
            fix = f"Slurm waits only for the first to end: remove our line, and run {ours} in yours"
            yield _check("EpilogSlurmctld", len(epilogs) == 1, " ".join(epilogs), fix)
        controllers = read_controllers(self.folder / "slurm.conf")
        if not controllers.has_backup:
            return
        lease = lease_of(controllers, self.config)
        holder = lease.holder().host if lease else ""
        found = f"the daemon on {holder} acts" if holder else "no daemon has taken the lease"
        fix = f"start the daemon on each controller, all of which share {controllers.state_folder}"
        yield _check("failover", holder, found, fix, WARNING)
        least = controllers.takeover_after * 3 // 2  # the backup pings every third of that time
        good = self.config.recovery.give_up_after >= least
        fix = f"a failover would end a recovery: raise recovery.give_up_after to {least}"
        yield _check("SlurmctldTimeout", good, f"{controllers.takeover_after} s", fix, WARNING)

    def accounting(self) -> Iterator[Check]:
        if not self.conf.has_slurmdbd:
            return
        backlog = accounting_jam.backlog()
        good, found = backlog < accounting_jam.LONG_BACKLOG, f"{backlog} records wait for slurmdbd"
        yield _check("accounting", good, found, accounting_jam.HELP, WARNING)

    def files(self) -> Iterator[Check]:
        stale = generated.changes(
            self.folder, self.config, self.config_path, self.conf, self.version
        )
        if conf_block.is_present(self.folder):  # whose copy of a list may hide the site's newer one
            lines = generated.conf_lines(self.folder, self.configless)
            stale += conf_block.adding(self.folder, lines)
        found = "; ".join(change.summary for change in stale[:3])
        if len(stale) > 3:
            found += "; ..."
        fix = "run 'slurm-nvl init' again, copy the files to every node, and reconfigure"
        yield _check("files", not stale, f"init would {found}" if stale else "up to date", fix)
        scripts = [generated.script(self.folder, name) for name in generated.SCRIPTS]
        inert = [str(path) for path in scripts if path.exists() and ~path.stat().st_mode & 0o111]
        found = f"not executable: {' '.join(inert)}" if inert else "executable"
        yield _check("hooks", not inert, found, "Slurm would drain nodes: run chmod 755 on them")
        wanted = self.folder / generated.SERVICES / _UNIT.name
        if os.path.lexists(_UNIT) and wanted.exists():
            good = not _UNIT.is_symlink() and _UNIT.read_bytes() == wanted.read_bytes()
            found = "a copy of ours" if good else f"{_UNIT} is a link, or is not what init wrote"
            fix = f"systemd follows no link into a folder that is mounted later: copy {wanted}"
            yield _check("unit", good, found, fix, WARNING)

    def nodes(self) -> Iterator[Check]:
        settings, nodes = self.config.topology, self.snapshot.nodes.values()
        awake = (n for n in nodes if not (n.silent or n.asleep or "down" in n.states))
        names = [node.name for node in awake if self.config.manages(node.partitions)]
        paths = [generated.script(self.folder, name) for name in hooks.HOOKS.values()]
        paths.append(self.folder / SHIPPED_CONFIG if self.configless else self.config_path)
        files = {
            configless.on_a_node(path.name) if self.configless else path: store.content(path)
            for path in paths
        }
        found = node_check.ask(remote_shells(names, settings), files, settings.answer_within)
        if found.faults:
            copy = "" if self.configless else f"copy {self.folder} there, "
            fix = f"install the same package on them, {copy}and run 'scontrol reconfigure'"
            yield Check("nodes", FAILURE, "; ".join(islice(grouped(found.faults), 3)), fix)
        else:
            good = len(names) - len(found.unasked)
            said = [f"{good} of {len(names)} have the package and its files"]
            said += islice(grouped(found.unasked), 2)
            fix = "set topology.remote_shell to a command that reaches a node, or give --no-nodes"
            yield _check("nodes", not found.unasked, "; ".join(said), fix, WARNING)

    def privileges(self) -> Iterator[Check]:
        owners, name = (0, self.user.pw_uid), self.user.pw_name
        fix = f"run this, and the daemon, as {name} or root"
        yield _check("user", os.geteuid() in owners, f"uid {os.geteuid()}", fix, WARNING)
        state = Path(self.config.daemon.state_dir)
        info = state.stat() if state.exists() else None
        private = info and info.st_uid == self.user.pw_uid and not info.st_mode & 0o077
        found = f"{state} is {stat.filemode(info.st_mode) if info else 'missing'}"
        yield _check("state", private, found, f"run: install -d -o {name} -m 700 {state}")
        full = lack_of_space(self.config)
        fix = "free some space there, or set daemon.state_dir"
        yield _check("space", not full, full or "enough for the journal", fix)
        code = [Path(sys.executable).resolve(), Path(slurm_nvl.__file__).parent]
        run = [*code, self.config_path, *self.folder.glob("nvl-*.sh"), *self.folder.glob("*.lua")]
        infos = {p: p.stat() for path in run if path.exists() for p in (path, *path.parents)}
        exposed = sorted(str(path) for path, info in infos.items() if _exposed(info, owners))
        found = f"others may change {' '.join(exposed[:3])}" if exposed else "closed to others"
        fix = f"what Slurm runs must be owned and writable by root or {name} alone: chown and chmod"
        yield _check("code", not exposed, found, fix)
        reach = (p for path in code for p in (path, *path.parents) if p in infos)
        closed = [str(path) for path in reach if not _open_to(infos[path], self.user.pw_uid)]
        found = f"{name} may not enter {closed[0]}" if closed else f"open to {name}"
        yield _check("package", not closed, found, "install it in a place such as /opt", WARNING)
        needed = (p for path in (*code, self.config_path) for p in (path, *path.parents))
        hidden = [str(p) for p in needed if p in infos and not _open_to_all(infos[p])]
        found = f"users may not read {hidden[0]}" if hidden else "open to all"
        fix = "the TaskEpilog runs as a job's owner, and keeps a failed job's dependents waiting"
        yield _check("users", not hidden, found, f"{fix}: chmod o+rX it", WARNING)

    def topology(self) -> Iterator[Check]:
        snapshot, config, live = self.snapshot, self.config, self.slurm.topology()
        managed = {name for name, n in snapshot.nodes.items() if config.manages(n.partitions)}
        outside = managed - snapshot.rack_of.keys()
        found = f"in no block: {brief(outside)}" if outside else f"{len(snapshot.racks)} racks"
        fix = "add them to the inventory, or list the partitions of racks in nvl.yaml"
        yield _check("blocks", managed and not outside, found, fix)
        others = [name for name in self.slurm.blockless_partitions() if config.manages([name])]
        found = f"on a topology with no blocks: {brief(others)}" if others else "on the blocks"
        fix = "give them the blocks' Topology in slurm.conf, or list only the others in nvl.yaml"
        yield _check("partitions", not others, found, fix)
        written = store.in_use(self.folder, self.version).topology().homes
        same = all(written.get(node) == live.homes.get(node) for node in managed)
        found = "as the controller has it" if same else "not what the controller has"
        yield _check("topology file", same, found, "run 'slurm-nvl topology apply'")
        short, long = [], []
        for rack in snapshot.racks:
            for shape in config.shapes_of(snapshot.partitions_of(rack.nodes)):
                if len(rack.nodes) <= shape.slice < shape.nodes:
                    short.append(rack.name)
                if len(rack.nodes) > shape.nodes:
                    long.append(rack.name)
        found = f"too large: {brief(long)}" if long else f"no room for spares: {brief(short)}"
        fix = "check the inventory, and rack.nodes in nvl.yaml"
        good = not (short or long)
        yield _check("rack size", good, "as configured" if good else found, fix, WARNING)
        weights = {node.own_weight for node in snapshot.nodes.values() if node.name in managed}
        fix = "Slurm fills light nodes first, even in whole racks: give them all one Weight"
        found = f"{len(weights)} different" if len(weights) > 1 else "equal"
        yield _check("node weights", len(weights) < 2, found, fix, WARNING)

    def daemon(self) -> Iterator[Check]:
        if os.access(state := Path(self.config.daemon.state_dir), os.X_OK):
            beat = state / HEARTBEAT_NAME
            age = time.time() - beat.stat().st_mtime if beat.exists() else None
            found = "it has never run" if age is None else f"its last pass was {age:.0f} s ago"
            fix = f"start {generated.SERVICES}/slurm-nvl.service, or add the cron entry"
            yield _check("daemon", age is not None and age < _QUIET_SECONDS, found, fix)
        if self.config.daemon.backend == "pyslurm":
            try:
                yield Check("pyslurm", OK, PyslurmBackend().require_usable())
            except SlurmError as error:
                yield Check("pyslurm", FAILURE, "the daemon cannot use it", str(error))
        pause, observing = self.snapshot.reservations.pause, self.config.daemon.observe_only
        if pause is not None:
            yield Check("mode", WARNING, pause or "paused", "run 'slurm-nvl resume'")
        else:
            found = "observing only" if observing else "active"
            fix = "when ready, remove observe_only from nvl.yaml"
            yield _check("mode", not observing, found, fix, WARNING)


def _exposed(info: os.stat_result, owners: tuple[int, int]) -> bool:
    """Whether others can change it. They cannot replace a file in a sticky folder, such as /tmp."""
    writable = info.st_mode & (0o022 if info.st_gid not in owners else 0o002)
    return info.st_uid not in owners or bool(writable and not info.st_mode & stat.S_ISVTX)


def _open_to(info: os.stat_result, uid: int) -> bool:
    return uid in (0, info.st_uid) or bool(info.st_mode & 0o001)


def _open_to_all(info: os.stat_result) -> bool:
    return bool(info.st_mode & (0o001 if stat.S_ISDIR(info.st_mode) else 0o004))
