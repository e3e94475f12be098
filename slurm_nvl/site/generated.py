"""The files beside slurm.conf that follow from nvl.yaml: plugins, hooks, units and dashboards."""

from __future__ import annotations

import pwd
from pathlib import Path

from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.settings import Config
from slurm_nvl.site import conf_block, hooks
from slurm_nvl.site.changes import Change, copying, writing
from slurm_nvl.slurm.conf import SlurmConf
from slurm_nvl.submit import plugins
from slurm_nvl.submit.policy import policy_of

SERVICES = "nvl-services"
SCRIPTS = (*hooks.HOOKS.values(), hooks.CONTROLLER_HOOK, hooks.HEALTH_CHECK)
MONITORING = ("prometheus-rules.yml", "grafana-dashboard.json")


def script(folder: Path, name: str) -> Path:
    return folder / f"nvl-{name}"


def conf_lines(folder: Path) -> list[str]:
    return [
        "TopologyPlugin=topology/block",
        *(f"{key}=lua" for key in plugins.PLUGINS),
        *(f"{key}={script(folder, name)}" for key, name in hooks.HOOKS.items()),
        "JobFileAppend=1",
        "SchedulerParameters=batch_sched_delay=1",
    ]


def slurm_user(conf: SlurmConf) -> pwd.struct_passwd:
    """SlurmUser, who runs the daemon and the controller's hook."""
    for name in (conf.settings.get("slurmuser", "slurm"), "slurm"):
        try:
            return pwd.getpwnam(name)
        except KeyError:
            continue
    return pwd.getpwuid(0)


def is_ours(plugin: Path) -> bool:
    return plugin.exists() and read_text(plugin).startswith(plugins.HEADER)


def sites_task_epilog(folder: Path) -> str:
    """Slurm takes only one, so ours runs the site's. Empty if the site has none."""
    ours = script(folder, hooks.HOOKS["TaskEpilog"])
    lines = conf_block.lines_left(folder) if (folder / "slurm.conf").exists() else []
    given = [line.values["taskepilog"] for line in lines if "taskepilog" in line.values]
    if others := [path for path in given if path != str(ours)]:
        return others[-1]
    # An administrator who has put our line in place of the site's has left only our record of it.
    return hooks.chained_by(read_text(ours)) if given and ours.exists() else ""


def changes(
    folder: Path, config: Config, config_path: Path, conf: SlurmConf, version: tuple[int, ...]
) -> list[Change]:
    """The changes that bring the generated files up to date. Empty if they all are."""
    user, policy = slurm_user(conf), policy_of(config, conf.default_partition)
    found: list[Change] = []
    for name in plugins.PLUGINS.values():
        path, kept = folder / f"{name}.lua", folder / f"{name}.site.lua"
        if sites := path.exists() and not is_ours(path):
            if kept.exists():
                raise FileError(kept, f"{name}.lua is not ours either: merge the two into this one")
            why = f"the site's own {name} plugin runs from there, before ours"
            found.append(copying(path, kept, why))
        chained = kept if sites or kept.exists() else None
        text = plugins.render_plugin(name, policy, version, user.pw_uid, chained)
        found += writing(path, text.encode())
    spool = conf.settings.get("slurmdspooldir", hooks.DEFAULT_SPOOL)
    for name in SCRIPTS:
        text = hooks.render_hook(name, config, config_path, spool, sites_task_epilog(folder))
        found += writing(script(folder, name), text.encode(), 0o755)
    for name in hooks.SERVICES:
        text = hooks.render_service(name, user.pw_name, config_path)
        found += writing(folder / SERVICES / name, text.encode())
    for name in MONITORING:
        found += writing(folder / SERVICES / name, hooks.shipped(name).encode())
    return found
