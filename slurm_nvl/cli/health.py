"""health check, watch and reset: the commands that run on a compute node."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import socket
from pathlib import Path
from typing import Any

import click

from slurm_nvl.agent.checker import Checked, Checker
from slurm_nvl.agent.leftovers import Leftovers
from slurm_nvl.cli import common
from slurm_nvl.files.logs import printable
from slurm_nvl.files.places import CHECKS_FOLDER, KEPT
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.rules import HEALTHY, RETIRING
from slurm_nvl.model.settings import Config
from slurm_nvl.slurm.commands import connect


def _node_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
        raise ValueError(f"{text!r} is not a node's name")
    return text


_node = click.option(
    "--node",
    metavar="NAME",
    type=_node_name,
    default=lambda: os.environ.get("SLURMD_NODENAME") or socket.gethostname().split(".")[0],
    help="This node's name in Slurm. [default: $SLURMD_NODENAME, or the short host name]",
)


@click.group()
def health() -> None:
    """Find faults on a compute node."""


@health.command()
@_node
@click.option("--kernel-log", type=common.FILE, help="Judge this log, and probe nothing.")
@click.option("--smi-xml", type=common.FILE, help="Judge this 'nvidia-smi -q -x', likewise.")
@click.option("--nvlink", type=common.FILE, help="Judge this 'nvidia-smi nvlink -s', likewise.")
@click.option("--imex", type=common.FILE, help="Judge this 'nvidia-imex-ctl -N', likewise.")
@click.option("--dcgm", type=common.FILE, help="Judge this 'dcgmi health -c', likewise.")
@click.option(
    "--infiniband",
    type=click.Path(path_type=Path),
    metavar="DIR",
    multiple=True,
    help="Judge this copy of /sys/class/infiniband, likewise. A later one shows flaps.",
)
@click.option("--partition", help="Whose rack shape the files are held to. [default: rack]")
@click.option("--report", is_flag=True, help="Send the verdict to the daemon, through Slurm.")
@click.option("--drain", is_flag=True, help="Report, and drain the node if due and allowed.")
@common.json_option
@common.log_format_option
@common.config_option
def check(
    node: str,
    partition: str | None,
    report: bool,
    drain: bool,
    as_json: bool,
    log_format: str | None,
    **files: Any,
) -> int:
    """Probe this node: healthy (exit status 0), suspect, retiring or failed."""
    config = common.config()
    common.start_logging(log_format, config)
    checker = Checker(node, config, connect(config))
    if any(files.values()):
        from slurm_nvl.health.saved import Saved, signals_in_files  # a node's check needs none

        shape = config.shape_of(partition) if partition else config.rack
        gpus = shape.gpus_per_node if shape else None
        signals = signals_in_files(Saved(**files), config.health, gpus)
        if report or drain:
            checked = checker.report_findings(signals)
        else:
            checked = Checked.of(signals, config.health.rules)
    elif partition:
        raise UsageError("--partition is for --smi-xml: a node's own partitions come from Slurm")
    else:
        checked = checker.check(report or drain)
        if report and not os.getuid():  # as the node may have no watcher
            Leftovers(Path(CHECKS_FOLDER, KEPT)).tend()
    _show(checked, config, as_json)
    if checked.unsent:
        common.say(f"slurm-nvl: the verdict was not reported: {checked.unsent}")
    elif drain and checked.needs_drain:
        from slurm_nvl.agent.self_drain import drain_self  # slow to import, and rarely needed

        common.say(printable(drain_self(node, config, connect(config))))
    return int(checked.verdict != HEALTHY or bool(checked.unsent))


def _show(checked: Checked, config: Config, as_json: bool) -> None:
    rules = config.health.rules
    if as_json:
        rows = [
            each._asdict()
            | {"verdict": each.verdict(rules), "retiring": each.outcome(rules) == RETIRING}
            for each in checked.signals
        ]
        record = {"verdict": checked.verdict, "retiring": checked.retiring, "cause": checked.cause}
        click.echo(json.dumps(record | {"signals": rows}))
    else:
        click.echo(checked.verdict)  # scripts read this line, so it is one of the three verdicts
        for each in checked.signals:
            click.echo(printable(f"  {each.outcome(rules)}: {each.text} [{each.name}]"))


@health.command()
@_node
@click.option("--kernel-log", type=common.FILE, help="The log to follow. [default: /dev/kmsg]")
@common.log_format_option
@common.config_option
def watch(node: str, kernel_log: Path | None, log_format: str | None) -> None:
    """Follow the kernel log, probe at intervals, and report to the daemon. Run it as root."""
    from slurm_nvl.agent.watcher import watch as watch_nodes

    config = common.config()
    if kernel_log:
        settings = dataclasses.replace(config.health, kernel_log=str(kernel_log))
        config = dataclasses.replace(config, health=settings)
    common.start_logging(log_format, config)
    common.unwind_on_termination()
    with contextlib.suppress(KeyboardInterrupt):
        watch_nodes([connect(config).node(node).name], config, connect(config))


@health.command()
@_node
@common.config_option
def reset(node: str) -> None:
    """After a repair without a reboot: forget what the kernel has logged so far."""
    config = common.config()
    Checker(node, config, connect(config)).reset()
