"""daemon and health: the commands that systemd or cron runs."""

from __future__ import annotations

import contextlib
import socket
import sys
from pathlib import Path

import click

from slurm_nvl.cli import common
from slurm_nvl.core.plan import make_plan
from slurm_nvl.daemon.loop import Daemon
from slurm_nvl.health.watch import watch_logs
from slurm_nvl.slurm.client import Client


@click.command()
@click.option("--once", is_flag=True, help="Exit when there is nothing left to do: the cron form.")
@click.option("--dry-run", is_flag=True, help="Print the next steps, take none, and exit.")
@common.config_option
def daemon(once: bool, dry_run: bool) -> None:
    """Keep spares, drain failed nodes, and restart their jobs in the same racks."""
    config = common.config()
    slurm = Client(config.daemon.command_timeout)
    common.start_logging()
    if dry_run:
        plan = make_plan(slurm.snapshot(), config)
        for note in plan.notes or ["nothing to do"] * (not plan.actions):
            common.say(note)
        for action in plan.actions:
            click.echo(f"would {action}")
    elif once:
        sys.exit(0 if Daemon(config, slurm).run_once() else 1)
    else:
        common.unwind_on_termination()
        with contextlib.suppress(KeyboardInterrupt):
            Daemon(config, slurm).run_forever()


@click.group()
def health() -> None:
    """Find faults on a compute node."""


@health.command()
@click.option("--node", help="This node's name in Slurm. [default: the short host name]")
@click.option("--kernel-log", type=common.FILE, default="/dev/kmsg", show_default=True)
@common.config_option
def watch(node: str | None, kernel_log: Path) -> None:
    """Follow the kernel log, and report fatal GPU faults to the daemon. Run it as root."""
    config = common.config()
    slurm = Client(config.daemon.command_timeout)
    common.start_logging()
    common.unwind_on_termination()
    node = slurm.node(node or socket.gethostname().split(".")[0]).name
    with contextlib.suppress(KeyboardInterrupt):
        watch_logs({node: kernel_log}, slurm, config.recovery.release_steps)
