"""A lab in a virtual machine, which has systemd, cron and cgroups, and no network device.

Run as a program, this is process 1 of the lab's namespaces on the host. It starts QEMU, has
`guest` set the machine up, and keeps one ssh connection open over a serial port. Each command is
a session of that connection, which passes on terminals and exit statuses.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import slurm_nvl
from slurm_nvl.lab import host, layout, vm_image
from slurm_nvl.lab.boot import READY
from slurm_nvl.model.errors import LabError, NvlError

_BOOT_LIMIT = 600
_CONSOLE, _PORT, _CONTROL = "console.log", "port", "control"  # in the lab's folder
_MEGABYTES, _MEGABYTES_A_NODE = 1024, 160
_KERNEL_LINE = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet"
# For an emulator's sake. With addresses that do not vary, it translates each program only once.
_KERNEL_LINE += " norandmaps mitigations=off audit=0 init_on_alloc=0 SYSTEMD_SECCOMP=0"


def check(spec: layout.Spec) -> None:
    """Raise LabError if the host or the spec rules a virtual machine out, before any build."""
    if platform.machine() != "x86_64":
        raise LabError("--runtime vm needs an x86-64 machine: use --runtime namespaces")
    if spec.site != layout.Spec.site or spec.accounting:
        raise LabError("--runtime vm has only the plain site: leave out --site and --accounting")
    for name in ("qemu-system-x86_64", "ssh"):
        host.program(name)


def command_line(folder: Path, command: Sequence[str], terminal: bool = False) -> list[str]:
    """Wait out any reboot, and return the host's command line that runs `command` in the VM."""
    _wait_for(folder, _CONTROL)
    # A socket's path may have only 107 bytes, so ssh is given one from the lab's folder.
    line = [host.program("env"), f"--chdir={folder}", *_ssh("ProxyCommand=false")]
    return [*line, "-t" if terminal else "-T", "root@lab", f"exec {shlex.join(command)}"]


def _ssh(*options: str) -> list[str]:
    settings = [f"-o{option}" for option in ("BatchMode=yes", "LogLevel=QUIET", *options)]
    return [host.program("ssh"), "-F", "none", "-S", _CONTROL, *settings]


def _wait_for(folder: Path, name: str, qemu: subprocess.Popen[bytes] | None = None) -> None:
    deadline = time.monotonic() + _BOOT_LIMIT
    while not (folder / name).exists():
        if not folder.exists() or (qemu and qemu.poll() is not None):
            raise LabError("the virtual machine has ended")
        if time.monotonic() > deadline:
            last = (folder / _CONSOLE).read_text(errors="replace").splitlines()[-8:]
            raise LabError("\n".join(["the virtual machine does not answer. It printed:", *last]))
        time.sleep(0.1)


def _has_kvm() -> bool:
    """Whether KVM works. Some virtual hosts offer a /dev/kvm that cannot run a stock kernel."""
    in_hardware = re.search(r"^flags.* (vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.M)
    return bool(in_hardware) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def _qemu(image: Path, spec: layout.Spec) -> list[str]:
    disk = str(image / vm_image.DISK).replace(",", ",,")
    line = [host.program("qemu-system-x86_64"), "-nodefaults", "-nic", "none", "-display", "none"]
    if _has_kvm():
        line += ["-accel", "kvm", "-cpu", "host", "-smp", str(min(os.cpu_count() or 1, 8))]
    else:
        # Its clock counts a nanosecond for each instruction, and keeps pace only while it is idle.
        # By a true clock it would be so slow that Slurm's time-outs and ours ran out.
        line += ["-accel", "tcg", "-icount", "shift=0"]
    line += ["-m", str(_MEGABYTES + _MEGABYTES_A_NODE * len(spec.nodes))]
    line += ["-kernel", str(image / vm_image.KERNEL), "-append", _KERNEL_LINE]
    # What the machine writes goes to a temporary file, so labs share one image.
    line += ["-drive", f"file={disk},id=disk,if=none,format=raw,snapshot=on"]
    line += ["-device", "nvme,drive=disk,serial=lab", "-device", "virtio-serial-pci"]
    line += ["-chardev", f"socket,id=port,path={_PORT},server=on,wait=off"]
    line += ["-device", "virtserialport,chardev=port"]
    return [*line, "-serial", f"file:{_CONSOLE}", "-qmp", "stdio"]


def _connect(image: Path) -> subprocess.Popen[bytes]:
    """Start the shared ssh connection. It makes the control socket once sshd has started."""
    Path(_CONTROL).unlink(missing_ok=True)
    line = _ssh("ProxyCommand=-", "StrictHostKeyChecking=no", f"UserKnownHostsFile={os.devnull}")
    line += ["-MN", "-i", str(image / vm_image.KEY), "root@lab"]
    with socket.socket(socket.AF_UNIX) as port:
        port.connect(_PORT)
        return subprocess.Popen(line, stdin=port.fileno(), stdout=port.fileno())


def _set_up(folder: Path, spec: layout.Spec) -> None:
    source = Path(slurm_nvl.__file__).parent
    tar = ["tar", "-c", "--exclude=__pycache__", "--owner=0", "--group=0", "--mode=u=rwX,go=rX"]
    code = subprocess.check_output([*tar, source.name], cwd=source.parent)
    script = f"mkdir {spec.code_dir} && tar -xmC {spec.code_dir} && "
    script += f'echo "$0" >{layout.SPEC_FILE} && '
    script += f"PYTHONPATH={spec.code_dir} exec python3 -m slurm_nvl.lab.guest"
    command = ["env", f"PATH={host.SYSTEM_PATH}", "LANG=C.UTF-8", "sh", "-c", script]
    line = command_line(folder, [*command, (folder / layout.SPEC_FILE.name).read_text()])
    if subprocess.run(line, input=code).returncode:
        raise LabError("setting the virtual machine up failed")


def main(image: Path, folder: Path) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.chdir(folder)
    folder.chmod(0o700)
    os.environ["TMPDIR"] = str(folder)
    spec = layout.Spec.load(folder / layout.SPEC_FILE.name)
    print("Booting a virtual machine", "under KVM" if _has_kvm() else "by emulation", flush=True)
    qemu = subprocess.Popen(_qemu(image, spec), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert qemu.stdin and qemu.stdout
    if not qemu.stdout.readline():  # its greeting, by which time the port listens
        raise LabError("QEMU did not start")
    qemu.stdin.write(b'{"execute": "qmp_capabilities"}\n')
    qemu.stdin.flush()
    connection = _connect(image)
    _wait_for(folder, _CONTROL, qemu)
    _set_up(folder, spec)
    print(READY, flush=True)
    for line in qemu.stdout:  # until the machine is powered off, which ends the lab
        if json.loads(line).get("event") == "RESET":
            connection.kill()
            connection.wait()
            connection = _connect(image)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]))
    except NvlError as error:
        sys.exit(str(error))
