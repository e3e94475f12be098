"""The kernel's own messages about drives, file systems, network cards and CPUs, as signals.

Each must start its line, after the log's own prefix. A user chooses no more of a line's start than
a process's name. Each of these is longer than that, and none has the "[42]" that follows it.
"""

from __future__ import annotations

import re

from slurm_nvl.model.rules import Signal

# How the messages start in /dev/kmsg, and a rare word of each, by which a log is searched.
STARTS = (b"nvme ", b"md/raid", b"EXT4-fs", b"XFS ", b"BTRFS ", b"mlx5_core ", b"watchdog: ")
WORDS = (
    b" failure",
    b" filesystem",
    b"forced readonly",
    b"poll_health:",
    b"event[error]",
    b"soft lockup",
)

# That of /dev/kmsg, of syslog or the journal, of 'dmesg -x', and dmesg's time.
_PREFIX = r"(?:\d+,\d+,[^;]*;|\S[^][]*? kernel: |kern *: *\w+ *: )?(?:\[[\w .:+,-]*] ?)?"
# A user may be able to mount an image of their own, which is on a loop device.
_DISK = r"(?P<device>(?:nvme|md|dm-|sd|vd|xvd)\w+)"
_CARD = r"mlx5_core (?P<device>[0-9a-f:.]+): \w+:\d+:\(pid \d+\): "
_READ_ONLY = Signal("disk-read-only", "storage on {} has gone read-only or shut down")
_MESSAGES = {
    # drivers/nvme/host/pci.c, so the drive is the node's own
    r"nvme (?P<device>nvme\d+): (?:Disabling device after reset|Removing after probe) failure": (
        Signal("disk-dead", "drive {} is dead")
    ),
    # drivers/md/raid0.c, which has no colon after the level, and raid1.c, raid5.c and raid10.c
    r"md/raid0:?(?P<device>md\w+): Disk failure on": Signal("raid-failed", "RAID 0 {} has failed"),
    r"md/raid(?:10?)?:(?P<device>md\w+): Disk failure on": (
        Signal("raid-degraded", "RAID {} has lost a drive")
    ),
    # fs/ext4/super.c, fs/xfs/xfs_fsops.c and xfs_log.c, and fs/btrfs/messages.c
    rf"EXT4-fs \({_DISK}\): Remounting filesystem read-only": _READ_ONLY,
    rf"XFS \({_DISK}\): (?:[^][]* Shutting down|Please unmount the) filesystem": _READ_ONLY,
    rf"BTRFS \w+ \(device {_DISK}[^)]*\): forced readonly": _READ_ONLY,
    # drivers/net/ethernet/mellanox/mlx5/core/health.c and events.c
    rf"{_CARD}(?:device's health compromised|Fatal error \d+ detected)": (
        Signal("nic-failed", "network card {} has failed")
    ),
    rf"{_CARD}Port module event\[error]": Signal("nic-cable", "network card {} has a cable error"),
    # kernel/watchdog.c
    r"watchdog: BUG: soft lockup - (?P<device>CPU#\d+) stuck": (
        Signal("cpu-soft-lockup", "{} had a soft lockup")
    ),
}


def signal_in(line: str) -> Signal | None:
    for message, (name, text) in _MESSAGES.items():
        if found := re.match(_PREFIX + message, line):
            return Signal(name, text.format(found["device"]))
    return None
