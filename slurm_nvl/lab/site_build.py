"""A site's own build of Slurm, which a lab runs in place of Debian's.

The build's prefix is mounted read-only at MOUNT. Its parts are linked at the paths that were
compiled into it, and its programs are mounted over Debian's, so that a script with a PATH of its
own runs them too.
"""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

from slurm_nvl.lab import layout
from slurm_nvl.model.errors import LabError

MOUNT = layout.RUN_DIR / "slurm"

_DAEMONS = ("slurmctld", "slurmd", "slurmstepd")
_COMMANDS = ("salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
_OTHER_COMMANDS = "sacct sacctmgr sattach sbcast scrontab sdiag sprio sreport sshare sstat strigger"
_REQUIRED = [f"sbin/{name}" for name in _DAEMONS] + [f"bin/{name}" for name in _COMMANDS]
_OPTIONAL = ["sbin/slurmdbd"] + [f"bin/{name}" for name in _OTHER_COMMANDS.split()]
# Plugins that Slurm's configure leaves out, or links to other libraries, and what each needs.
_PLUGINS = {"auth_munge": "MUNGE", "cred_munge": "MUNGE", "topology_block": "Slurm 23.11 or later"}
_FOR_SUBMISSION = {"job_submit_lua": "Lua"}
_FOR_ACCOUNTING = {"accounting_storage_mysql": "MariaDB's client library"}


def check(spec: layout.Spec) -> None:
    """Raise LabError if the build cannot be used. It runs on the host, before anything starts."""
    prefix = Path(spec.slurm_from)
    problem = f"cannot run the Slurm in {prefix}"
    if spec.runtime != "namespaces":
        raise LabError(f"{problem}: --slurm-from needs --runtime namespaces")
    if not (prefix.is_absolute() and prefix.is_dir()):
        raise LabError(f"{problem}: give the full path of the folder that was its --prefix")
    for path in _prefixes(spec):
        debians = path.parts[1:2] in ((), ("usr",), ("bin",), ("sbin",), ("lib",), ("lib64",))
        if debians and not path.is_relative_to("/usr/local"):
            raise LabError(
                f"{problem}: the lab keeps its own system there. Build it with a --prefix such "
                "as /opt/slurm or /usr/local"
            )
    required = [*_REQUIRED, "sbin/slurmdbd", "bin/sacctmgr"] if spec.has_slurmdbd else _REQUIRED
    if missing := [name for name in required if not (prefix / name).is_file()]:
        raise LabError(
            f"{problem}: it has no {', '.join(missing)}. Give the folder that was its --prefix, "
            "after 'make install'"
        )
    for name, needs in _plugins(spec).items():
        if not _plugin_files(prefix, name):
            raise LabError(f"{problem}: it has no plugin {name}.so. Build it again with {needs}")


def programs(prefix: Path) -> list[str]:
    """Return those of Slurm's programs that the build has, as paths such as "bin/sinfo"."""
    return [name for name in _REQUIRED + _OPTIONAL if (prefix / name).is_file()]


def link(spec: layout.Spec, top: Path) -> None:
    """Put the build where it expects to be, in the file system that is to be the lab's."""
    source = Path(spec.slurm_from)
    libraries = [str(path.relative_to(source)) for path in source.glob("lib*/*slurm*")]
    for prefix in _prefixes(spec):
        for name in programs(source) + libraries:
            path = top / prefix.relative_to("/") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(MOUNT / name)


def python_folders() -> list[Path]:
    """Inside the lab: return the folders of the build's Python packages, such as pyslurm."""
    names = ("python3", "python{}.{}".format(*sys.version_info))
    return [path for name in names for path in sorted(MOUNT.glob(f"lib*/{name}/*-packages"))]


def _prefixes(spec: layout.Spec) -> set[Path]:
    """Return the prefix as given and with links resolved: either may have been compiled in."""
    given = Path(spec.slurm_from)
    return {given, given.resolve()}


def _plugins(spec: layout.Spec) -> dict[str, str]:
    plugins = dict(_PLUGINS)
    if spec.production or not spec.stock:
        plugins |= _FOR_SUBMISSION
    if spec.has_slurmdbd:
        plugins |= _FOR_ACCOUNTING
    return plugins


def _plugin_files(prefix: Path, name: str) -> list[Path]:
    return sorted(prefix.glob(f"lib*/slurm/{name}.so"))


def offer_libraries() -> None:
    """Inside the lab: add lib/slurm to the library path. Slurm's plugins do not look there."""
    folders = "".join(f"{folder}\n" for folder in MOUNT.glob("lib*/slurm"))
    Path("/etc/ld.so.conf.d/00-site-build.conf").write_text(folders)
    subprocess.run(["ldconfig", "-X"], check=True)


def check_libraries(spec: layout.Spec) -> None:
    """Inside the lab: raise LabError if the build's programs or plugins lack a library."""
    files = [MOUNT / name for name in _REQUIRED]
    files += [path for name in _plugins(spec) for path in _plugin_files(MOUNT, name)]
    listed = subprocess.run(["ldd", *files], capture_output=True, text=True)
    said = listed.stdout + listed.stderr
    missing = set(re.findall(r"(\S+) => not found", said))
    missing |= set(re.findall(r"version `(\S+)' not found", said))
    problem = f"cannot run the Slurm in {spec.slurm_from}"
    if any(name.startswith("libslurm") for name in missing):
        raise LabError(
            f"{problem}: its programs do not find Slurm's own library. Give the folder that was "
            "its --prefix, and build it without --without-rpath"
        )
    if missing:
        raise LabError(
            f"{problem}: it needs {', '.join(sorted(missing))}, which the lab's Debian lacks. Put "
            f"a copy of each library in {spec.slurm_from}/lib/slurm, or build Slurm on Debian"
        )
