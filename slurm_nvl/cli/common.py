"""What the commands share."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from slurm_nvl.config import load_config
from slurm_nvl.files import logs
from slurm_nvl.files.places import CONFIG_VARIABLE
from slurm_nvl.model.settings import LOG_FORMATS, Config

FILE = click.Path(path_type=Path, readable=False)

_QUIET_SECONDS = 5
_Command = TypeVar("_Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
log_format_option = click.option(
    "--log-format", type=click.Choice(LOG_FORMATS), help="[default: daemon.log_format]"
)
force_option = click.option("--force", is_flag=True, help="Go on despite a risk that was named.")
slurm_dir_option = click.option(
    "--slurm-dir",
    type=FILE,
    default=lambda: Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf").parent,
    help="The folder of slurm.conf. [default: that of $SLURM_CONF, or /etc/slurm]",
)


def release(text: str) -> tuple[int, ...]:
    """Parse an option that names a release of Slurm, such as 26.05."""
    if not re.fullmatch(r"[0-9]{2}(\.[0-9]{1,2}){1,2}", text):
        raise ValueError(f"{text!r} is not a release of Slurm, such as 26.05")
    return tuple(map(int, text.split(".")))


def config_option(command: _Command) -> _Command:
    """Add --config, which may stand before or after the subcommand."""

    def remember(context: click.Context, _: click.Parameter, path: Path | None) -> None:
        if path:
            context.meta["config"] = path

    explanation = f"The config file. [default: ${CONFIG_VARIABLE}, or nvl.yaml beside slurm.conf]"
    option = click.option(
        "--config", type=FILE, expose_value=False, callback=remember, help=explanation
    )
    return option(command)


def config_path() -> Path | None:
    path: Path | None = click.get_current_context().meta.get("config")
    return path


def config() -> Config:
    return load_config(config_path())


def say(message: str) -> None:
    """Print to standard error, without any control code but line breaks."""
    click.echo("\n".join(map(logs.printable, message.split("\n"))), err=True)


def wrap(text: str, width: int = 80, indent: str = "") -> list[str]:
    """Break text into lines at spaces only, so that a flag, a path or a node list stays whole."""
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def start_logging(form: str | None, settings: Config) -> None:
    logs.start_logging(form or settings.daemon.log_format)


def unwind_on_termination() -> None:
    """Make SIGTERM and SIGHUP clean up as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that prints a stage to standard error, under a spinner on a terminal."""
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    with console.status(""):
        yield console.print


@contextlib.contextmanager
def counter(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets a progress bar. Off a terminal, print only `what`."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        say(what)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextlib.contextmanager
def percent(what: str) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the share that is done, from 0 to 1.

    A terminal shows a bar. Anything else gets a line every few seconds.
    """
    next_line = time.monotonic() + _QUIET_SECONDS

    def advance(done: float) -> None:
        nonlocal next_line
        show(int(100 * done))
        if time.monotonic() > next_line and not sys.stderr.isatty():
            say(f"{done:.0%} done")
            next_line = time.monotonic() + _QUIET_SECONDS

    with counter(what, 100) as show:
        yield advance
