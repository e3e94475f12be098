"""Debian systems with Slurm in them, built on first use and cached."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import subprocess
from pathlib import Path

from slurm_nvl.lab import host
from slurm_nvl.model.errors import LabError

SUITES = {"24.11": "trixie", "26.05": "forky"}
MIRROR_VARIABLE = "SLURM_NVL_MIRROR"

_PACKAGES = (
    "slurmctld,slurmd,slurm-client,slurm-wlm-basic-plugins,munge,procps,iproute2,mount,tini,"
    "python3,python3-click,python3-rich,python3-yaml,python3-clustershell,"
    "python3-prometheus-client,python3-charset-normalizer,python3-dateutil,python3-jinja2,"
    "python3-msgspec,python3-urllib3,python3-xxhash"
)
# A site with accounting also gets what its jobs would run: Open MPI, and a runtime for containers.
_FOR_ACCOUNTING = ",slurmdbd,mariadb-server,openmpi-bin,python3-mpi4py,crun"
# How the host reaches and trusts its mirror. Other Acquire:: settings are about its own indexes.
_PASSED_ON = re.compile(r'Acquire::(Check-[\w-]+|Retries|Force\w+|https?::\S+) ".+";')


def packages(accounting: bool = False) -> str:
    if accounting:
        return _PACKAGES + _FOR_ACCOUNTING
    return _PACKAGES


def _path(release: str, accounting: bool) -> Path:
    recipe = hashlib.sha256(packages(accounting).encode()).hexdigest()[:8]
    return host.home() / "roots" / f"{SUITES[release]}-{recipe}"


def ensure_root(release: str, progress: host.Progress, accounting: bool = False) -> Path:
    """Return a release's root, building it if need be. One that has slurmdbd serves every lab."""
    full = _path(release, accounting=True)
    root = full if full.is_dir() else _path(release, accounting)
    if not root.is_dir():
        with host.locked(root.parent / "lock", lambda: progress("Waiting for another build")):
            if not root.is_dir():
                build(SUITES[release], packages(accounting), root, progress)
    return root


def slurm_version(root: Path) -> str:
    """Return the version of Slurm that a root really has: Debian's testing suite moves on."""
    status = (root / "var/lib/dpkg/status").read_text()
    found = re.search(r"^Package: slurmctld\n(?:.+\n)*?Version: (?:\d+:)?([\d.]+)", status, re.M)
    if not found:
        raise LabError(f"{root} has no slurmctld: delete that folder to have it built again")
    return found[1]


def build(suite: str, included: str, root: Path, progress: host.Progress) -> None:
    draft, log = root.with_suffix(".partial"), root.with_suffix(".log")
    # In namespaces of its own, whatever mmdebstrap starts or mounts ends with it.
    command = [host.program("unshare"), "--mount", "--pid", "--kill-child", "--mount-proc"]
    command += [host.program("mmdebstrap"), "--variant=apt", f"--include={included}"]
    command += [f"--aptopt={line}" for line in _apt("apt-config", "dump") if _PASSED_ON.match(line)]
    command += [suite, str(draft), *_mirror()]
    host.remove_tree(draft)
    progress(f"Building a Debian {suite} system with Slurm (first use only)")
    try:
        with open(log, "w") as output:
            status = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            ).returncode
        if status:
            last = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
            raise LabError(
                f"building Debian {suite} failed. Check the mirror ({MIRROR_VARIABLE} sets it) "
                f"and that debian-archive-keyring is current. {log} ends:\n{last}"
            )
        draft.rename(root)
        log.unlink()
    finally:
        with contextlib.suppress(OSError):  # the next build starts by removing it
            host.remove_tree(draft)


def _apt(*command: str) -> list[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    except OSError:
        return []


def _mirror() -> list[str]:
    """Return the host's own Debian mirror, or [] to take mmdebstrap's default."""
    if named := os.environ.get(MIRROR_VARIABLE):
        return [named]
    sources = _apt("apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)")
    return [line.split()[1] for line in sources if re.fullmatch(r"Debian \S+", line)][:1]
