"""A lab as seen from the machine that hosts it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import slurm_nvl
from slurm_nvl.lab import container, host, layout, network, roots, site_build, vm, vm_image
from slurm_nvl.lab.boot import READY
from slurm_nvl.lab.layout import Spec
from slurm_nvl.lab.process import Process
from slurm_nvl.model.errors import LabError, UsageError, suggest
from slurm_nvl.model.hostlist import fold

FAULTS = ("xid", "crash", "hang", "switch", "gpu", "stall", *network.CUTS)
SERVICE_VERBS = ("start", "stop", "kill", "restart")

_PASSED_IN = re.compile(r"(NVL|SBATCH|SALLOC|SRUN|SQUEUE|SINFO)_\w+|TERM|COLUMNS|NO_COLOR")


class Lab:
    """One named cluster. Its processes, mounts and network exist only in its own namespaces."""

    def __init__(self, name: str = "default") -> None:
        if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
            raise UsageError(f"{name!r} cannot name a lab: use letters, digits, '_' and '-'")
        self.name = name
        self._folder = host.home() / "labs" / name

    @property
    def is_up(self) -> bool:
        name = self._container
        return container.running(name) if name else self._process("init") is not None

    @property
    def _container(self) -> str | None:
        """The name of the lab's container, if it runs in one."""
        record = self._folder / "container"
        return record.read_text() if os.path.exists(record) else None

    @property
    def spec(self) -> Spec:
        if not self._container:
            self._init()
        return Spec.load(self._folder / layout.SPEC_FILE.name)

    def up(
        self, spec: Spec, progress: host.Progress = lambda message: None, tied: bool = False
    ) -> str:
        """Boot the cluster and return its Slurm version. A failed boot leaves nothing behind.

        A tied lab ends with the thread that started it, even if that is killed, unless it is in a
        container.
        """
        root = None
        if spec.slurm_from:
            site_build.check(spec)
            if spec.release not in roots.SUITES:  # which then only chooses the Debian under it
                spec = replace(spec, release=Spec.release)
        if spec.in_vm:
            vm.check(spec)
            host.check_namespaces()
            root = vm_image.ensure_image(spec.release, progress)
        elif spec.runtime != "docker":
            host.check_namespaces()
            root = roots.ensure_root(spec.release, progress, spec.has_slurmdbd)
        with self._exclusive():
            if self.is_up:
                raise LabError(
                    f"lab {self.name!r} is already up: remove it with 'slurm-nvl lab down', "
                    "or give this one another --name"
                )
            self._remove()
            try:
                (self._folder / "top").mkdir(parents=True)
                spec.save(self._folder / layout.SPEC_FILE.name)
                if root is None:
                    name = f"slurm-nvl-{self.name}-{os.urandom(4).hex()}"
                    (self._folder / "container").write_text(name)
                    return container.start(name, spec, progress)
                self._boot("vm" if spec.in_vm else "enter", root, progress, tied)
            except BaseException:
                with contextlib.suppress(LabError):  # the first error says more
                    self._remove()
                host.remove_tree(self._folder)
                raise
        if spec.slurm_from or spec.in_vm:
            return self.run("slurmctld", "-V").split()[-1]
        return roots.slurm_version(root)

    def down(self) -> bool:
        """End the cluster and delete its files. Return whether there was one."""
        if not self._container:
            host.check_root()
        with self._exclusive():
            existed = self._folder.exists()
            self._remove()
        return existed

    @contextlib.contextmanager
    def running(self, spec: Spec, progress: host.Progress = lambda message: None) -> Iterator[str]:
        """Keep the lab up for the length of a with block, and yield its Slurm version."""
        version = self.up(spec, progress, tied=True)
        try:
            yield version
        finally:
            self.down()

    def command(
        self,
        command: Sequence[str],
        root: bool = False,
        terminal: bool = False,
        user: str = layout.USER,
    ) -> list[str]:
        """Return the host's command line that runs `command` in the lab."""
        user, home = ("root", "/root") if root else (user, f"/home/{user}")
        variables = {name: text for name, text in os.environ.items() if _PASSED_IN.fullmatch(name)}
        variables |= {"PATH": host.SYSTEM_PATH, "LANG": "C.UTF-8", "SHELL": "/bin/bash"}
        variables |= {"HOME": home, "USER": user, "LOGNAME": user} | self.spec.variables
        inner = ["/usr/bin/env", "-i", f"--chdir={home}"]
        inner += [f"{name}={text}" for name, text in variables.items()]
        inner += ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", *command]
        if name := self._container:
            return [*container.command_line(name, terminal), *inner]
        if self.spec.in_vm:
            return vm.command_line(self._folder, inner, terminal)
        line = [host.program("nsenter"), f"--target={self._init().pid}", *host.NAMESPACES]
        return [*line, "--root", "--wd", *inner]

    def run(
        self, *command: str, root: bool = False, stdin: str = "", user: str = layout.USER
    ) -> str:
        """Run a command in the lab and return its output. Raise LabError if it fails."""
        line = self.command(command, root, user=user)
        done = subprocess.run(line, input=stdin, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise LabError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
        return done.stdout

    def fail(self, node: str, how: str = "xid") -> None:
        """Break a node at the source: an Xid, a power cut, a freeze, a lost GPU or frozen tasks.

        For "switch", `node` is a rack, and each of its nodes logs a fatal fault of its links. For a
        cut it is a node or a rack.
        """
        if how not in FAULTS:
            raise UsageError(f"unknown fault {how!r}: {suggest(how, FAULTS)}")
        if how == "switch":
            self._inside("fail_switch", *self._nodes_of(node))
        elif how in network.CUTS:
            self._inside("cut", how, *self._nodes_to_cut(node))
        else:
            self._inside("fail", self._checked_node(node), how)

    def reconnect(self, name: str) -> None:
        """End every cut of a node, or of a rack's nodes."""
        self._inside("reconnect", *self._nodes_to_cut(name))

    def _nodes_to_cut(self, name: str) -> Sequence[str]:
        """Return the nodes that a cut of this node or rack concerns."""
        if not self.spec.production:
            raise LabError(
                f"the nodes of lab {self.name!r} share one network, so none can be cut off: "
                "start a lab with --site production"
            )
        if self._is_rack(name):
            return self._nodes_of(name)
        return [name if name in self.spec.cpu_nodes else self._checked_node(name)]

    def _is_rack(self, name: str) -> bool:
        return any(rack.name == name for rack in self.spec.inventory.racks)

    def blip(self, nodes: Sequence[str], seconds: float) -> None:
        """Freeze these nodes for `seconds`, as a pause of each whole machine would."""
        self._inside("blip", str(seconds), *map(self._checked_node, nodes))

    def repair(self, node: str, resume: bool = True) -> None:
        """Reboot a node, or each node of a rack, and with `resume` put it back in service."""
        if self._is_rack(node):
            self._inside("repair_rack" if resume else "reboot_rack", *self._nodes_of(node))
        else:
            self._inside("repair" if resume else "reboot", self._checked_node(node))

    def _nodes_of(self, name: str) -> tuple[str, ...]:
        spec = self.spec
        racks = {rack.name: rack.nodes for rack in spec.inventory.racks[: spec.racks]}
        if name not in racks:
            raise LabError(f"lab {self.name!r} has no rack {name!r}: name one of {fold(racks)}")
        return racks[name]

    def service(self, name: str, verb: str) -> None:
        """Start, stop, kill or restart slurmctld, the daemon or the watcher."""
        self._inside("service", name, verb)

    def _checked_node(self, node: str) -> str:
        nodes = self.spec.nodes
        if node not in nodes:
            raise LabError(f"lab {self.name!r} has no node {node!r}: name one of {fold(nodes)}")
        return node

    def _inside(self, *arguments: str) -> None:
        code = f"PYTHONPATH={self.spec.code_dir}"
        self.run("env", code, "python3", "-m", "slurm_nvl.lab.inside", *arguments, root=True)

    def _exclusive(self) -> contextlib.AbstractContextManager[None]:
        # Labs share 64 lock files. With one for each name, they would pile up for ever.
        return host.locked(host.home() / "locks" / f"{sum(self.name.encode()) % 64}")

    def _process(self, role: str) -> Process | None:
        return Process.recorded(self._folder / f"{role}.pid")

    def _init(self) -> Process:
        host.check_root()
        init = self._process("init")
        if init is None:
            raise LabError(f"lab {self.name!r} is not up: start it with 'slurm-nvl lab up'")
        return init

    def _boot(self, module: str, root: Path, progress: host.Progress, tied: bool) -> None:
        command = [host.program("setpriv"), "--pdeathsig=KILL"] if tied else []
        command += [host.program("unshare"), *host.NAMESPACES, "--kill-child", sys.executable]
        command += ["-m", f"slurm_nvl.lab.{module}", str(root), str(self._folder)]
        errors = self._folder / "boot.log"
        # Signals are blocked until the child's id is recorded, so that Ctrl-C cannot orphan it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            with open(errors, "w") as log:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    cwd=Path(slurm_nvl.__file__).parent.parent,
                    start_new_session=True,
                )
            if keeper := Process.of(child.pid):
                keeper.record(self._folder / "keeper.pid")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert child.stdout
        with child.stdout:
            for line in map(str.strip, child.stdout):
                if line == READY and keeper:
                    keeper.descendants()[0].record(self._folder / "init.pid")
                    return
                progress(line)
        child.wait()
        raise LabError(f"the lab did not start: {errors.read_text(errors='replace').strip()}")

    def _remove(self) -> None:
        if name := self._container:
            container.remove(name)
        if keeper := self._process("keeper"):
            # When a namespace's init has ended, so has every process in it.
            for init in keeper.descendants()[:1]:
                init.send(signal.SIGKILL, wait=60)
            keeper.send(signal.SIGKILL, wait=60)
        host.remove_tree(self._folder)
