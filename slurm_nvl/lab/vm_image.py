"""The disk of a lab in a virtual machine, built on first use and cached."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from slurm_nvl.lab import host, roots

DISK, KERNEL, KEY = "disk.ext4", "vmlinuz", "key"  # the files of an image's folder
KEPT_DIR = Path("/var/lib/lab")  # in the machine; /run/lab is a link to it, to outlast a reboot

# The kernel needs no initramfs for an NVMe disk, but its package asks for a tool that makes one.
_PACKAGES = (
    ",linux-image-cloud-amd64,tiny-initramfs,systemd-sysv,systemd-container,dbus,cron,bsdutils,"
    "openssh-server,openssh-client,python3-venv"
)
_PORT_UNIT = """\
[Unit]
Description=The way in for 'slurm-nvl lab exec': ssh over a serial port
ConditionVirtualization=!container
StartLimitIntervalSec=0

[Service]
# With 127.0.0.1 alone the resolver thinks that there is no IPv4, and lookups fail.
ExecStartPre=ip address replace 127.0.0.2/8 dev lo
ExecStartPre=mkdir -p /run/sshd
ExecStart=sh -c 'exec /usr/sbin/sshd -i -f /etc/ssh/port_config <>/dev/vport0p1 >&0'
KillMode=process
Restart=always
"""
_FILES = {
    "etc/hostname": "lab\n",
    "etc/machine-id": f"{1:032x}\n",
    "etc/ssh/port_config": "LoginGraceTime 0\nMaxSessions 1000\nPrintMotd no\n",
    "etc/systemd/system/lab-port.service": _PORT_UNIT,
    "etc/tmpfiles.d/lab.conf": f"d {KEPT_DIR}\nL /run/lab - - - - {KEPT_DIR}\n",
}
_DISABLED = ("slurmctld.service", "slurmd.service", "ssh.service")
# Of no use here, and slow under emulation.
_MASKED = (
    "getty.target timers.target systemd-logind.service ldconfig.service systemd-sysusers.service "
    "systemd-journal-catalog-update.service systemd-modules-load.service"
)


def ensure_image(release: str, progress: host.Progress) -> Path:
    """Return the folder of a release's DISK, KERNEL and KEY, building it if need be."""
    suite, packages = roots.SUITES[release], roots.packages() + _PACKAGES
    recipe = hashlib.sha256(repr((packages, _FILES, _DISABLED, _MASKED)).encode()).hexdigest()[:8]
    image = host.home() / "images" / f"{suite}-{recipe}"
    if not image.is_dir():
        with host.locked(image.parent / "lock", lambda: progress("Waiting for another build")):
            if not image.is_dir():
                _build(suite, packages, image, progress)
    return image


def _build(suite: str, packages: str, image: Path, progress: host.Progress) -> None:
    mkfs, keygen = host.program("mkfs.ext4"), host.program("ssh-keygen")
    draft, root = image.with_suffix(".draft"), image.with_suffix(".root")
    try:
        for folder in (draft, root):
            host.remove_tree(folder)
        roots.build(suite, packages, root, progress)
        progress("Packing it as a disk")
        draft.mkdir(0o700)
        subprocess.run([keygen, "-qN", "", "-t", "ed25519", "-f", draft / KEY], check=True)
        _prepare(root, draft / KEY)
        shutil.move(next(root.glob("boot/vmlinuz-*")), draft / KERNEL)
        (draft / DISK).touch()
        subprocess.run([mkfs, "-q", "-d", root, draft / DISK, "4G"], check=True)
        draft.rename(image)
    finally:
        with contextlib.suppress(OSError):  # the next build starts by removing them
            host.remove_tree(root)
            host.remove_tree(draft)


def _prepare(root: Path, key: Path) -> None:
    for name, text in _FILES.items():
        (root / name).write_text(text)
        (root / name).chmod(0o644)
    units = root / "etc/systemd/system"
    (units / "multi-user.target.wants/lab-port.service").symlink_to("../lab-port.service")
    for name in _DISABLED:
        (units / "multi-user.target.wants" / name).unlink()
    for name in _MASKED.split():
        (units / name).symlink_to(os.devnull)
    (root / "root/.ssh").mkdir(0o700, exist_ok=True)
    shutil.copy(key, root / "root/.ssh/id_ed25519")
    shutil.copy(key.with_suffix(".pub"), root / "root/.ssh/authorized_keys")
