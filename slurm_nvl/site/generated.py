"""The files beside slurm.conf that follow from nvl.yaml: plugins, hooks, units and dashboards."""

from __future__ import annotations

import pwd
from pathlib import Path

from slurm_nvl.files.places import SHIPPED_CONFIG
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.settings import Config
from slurm_nvl.site import conf_block, configless, hooks
from slurm_nvl.site.changes import Change, copying, writing
from slurm_nvl.slurm.conf import SlurmConf
from slurm_nvl.submit import plugins
from slurm_nvl.submit.policy import policy_of
from slurm_nvl.topology.store import content

SERVICES = "nvl-services"
SCRIPTS = (*hooks.HOOKS.values(), hooks.CONTROLLER_HOOK, hooks.HEALTH_CHECK)
MONITORING = ("prometheus-rules.yml", "grafana-dashboard.json")


def script(folder: Path, name: str) -> Path:
    return folder / f"nvl-{name}"


def hook_settings(folder: Path, shipped: bool = False) -> list[tuple[str, str]]:
    """Return the keys of slurm.conf that name our hooks, and their values.

    Configless Slurm sends its nodes each Epilog that is named without a path, and drains a node
    that lacks one. Not every release sends the TaskEpilog, so ours goes as an Epilog.
    """
    if not shipped:
        return [(key, str(script(folder, name))) for key, name in hooks.HOOKS.items()]
    names = {key: script(folder, name).name for key, name in hooks.HOOKS.items()}
    task_epilog = str(configless.on_a_node(names["TaskEpilog"]))
    return [("TaskEpilog", task_epilog), *(("Epilog", name) for name in names.values())]


def conf_lines(folder: Path, shipped: bool = False) -> list[str]:
    """Return the lines that slurm.conf needs. `shipped` is for a configless site."""
    return [
        "TopologyPlugin=topology/block",
        *(f"{key}=lua" for key in plugins.PLUGINS),
        *(f"{key}={value}" for key, value in hook_settings(folder, shipped)),
        *([f"Include {SHIPPED_CONFIG}"] if shipped else []),
        "JobFileAppend=1",
        "SchedulerParameters=batch_sched_delay=1",
    ]


def slurm_user(conf: SlurmConf) -> pwd.struct_passwd:
    """Return the account of SlurmUser, who runs the daemon and the controller's hook."""
    for name in (conf.settings.get("slurmuser", "slurm"), "slurm"):
        try:
            return pwd.getpwnam(name)
        except KeyError:
            continue
    return pwd.getpwuid(0)


def is_ours(plugin: Path) -> bool:
    return plugin.exists() and read_text(plugin).startswith(plugins.HEADER)


def sites_task_epilog(folder: Path) -> str:
    """Return the site's own TaskEpilog, or "". Slurm takes only one, so ours runs it."""
    ours = script(folder, hooks.HOOKS["TaskEpilog"])
    lines = conf_block.lines_left(folder) if (folder / "slurm.conf").exists() else []
    given = [line.values["taskepilog"] for line in lines if "taskepilog" in line.values]
    if others := [path for path in given if Path(path).name != ours.name]:
        return others[-1]
    # An administrator who has put our line in place of the site's has left only our record of it.
    return hooks.chained_by(read_text(ours)) if given and ours.exists() else ""


def changes(
    folder: Path,
    config: Config,
    config_path: Path,
    conf: SlurmConf,
    version: tuple[int, ...],
    config_text: str | None = None,
) -> list[Change]:
    """Return the changes that bring the generated files up to date, or [] if they all are.

    `config_text` is for a config that has yet to be written.
    """
    shipped = configless.applies(config, conf)
    found = _plugins(folder, config, conf, version, shipped)
    if shipped:
        text = read_text(config_path) if config_text is None else config_text
        found += writing(folder / SHIPPED_CONFIG, configless.shipped_config(text))
    spool = conf.settings.get("slurmdspooldir", hooks.DEFAULT_SPOOL)
    chained = _runnable_task_epilog(folder, shipped)
    in_job = "runinjob" in conf.settings.get("prologflags", "").lower()
    for name in SCRIPTS:
        text = hooks.render_hook(
            name,
            config,
            config_path,
            spool,
            chained,
            configless=shipped,
            run_in_job=in_job,
            accounted=conf.has_slurmdbd,
        )
        found += writing(script(folder, name), text.encode(), 0o755)
    for name in hooks.SERVICES:
        paths = config_path, folder / "slurm.conf"
        if shipped and name in hooks.NODE_SERVICES:
            paths = configless.on_a_node(SHIPPED_CONFIG), configless.on_a_node("slurm.conf")
        text = hooks.render_service(name, slurm_user(conf).pw_name, *paths)
        found += writing(folder / SERVICES / name, text.encode())
    for name in MONITORING:
        found += writing(folder / SERVICES / name, hooks.shipped(name).encode())
    return found


def _runnable_task_epilog(folder: Path, shipped: bool) -> str:
    given = sites_task_epilog(folder)
    if shipped and given and not given.startswith("/"):
        problem = (
            f"Slurm sends the TaskEpilog {given} to the nodes only while that line is in force, "
            "and ours replaces it: put the script on every node, and give its full path"
        )
        raise FileError(folder / "slurm.conf", problem)
    return given and str(folder / given)


def _plugins(
    folder: Path, config: Config, conf: SlurmConf, version: tuple[int, ...], shipped: bool
) -> list[Change]:
    uid, policy = slurm_user(conf).pw_uid, policy_of(config, conf.default_partition)
    found: list[Change] = []
    for name in plugins.PLUGINS.values():
        path, kept = folder / f"{name}.lua", folder / f"{name}.site.lua"
        if sites := path.exists() and not is_ours(path):
            if kept.exists():
                raise FileError(kept, f"{name}.lua is not ours either: merge the two into this one")
            why = f"the site's own {name} plugin runs from there, before ours"
            found.append(copying(path, kept, why))
        chained = kept if sites or kept.exists() else None
        # Slurm sends cli_filter.lua to the nodes, and no file that it loads.
        travels = chained and shipped and name == "cli_filter"
        source = content(path if sites else kept) if travels else None
        text = plugins.render_plugin(name, policy, version, uid, chained, source)
        found += writing(path, text.encode())
    return found
