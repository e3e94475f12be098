"""What the drills' command lines share."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import click

from slurm_nvl.cli.common import say, unwind_on_termination
from slurm_nvl.lab.roots import SUITES
from slurm_nvl.model.errors import NvlError

releases = click.option(
    "--slurm",
    "releases",
    type=click.Choice(list(SUITES)),
    multiple=True,
    default=list(SUITES),
    help="Only this release. [default: both]",
)

_Case = TypeVar("_Case")
_Result = TypeVar("_Result")


def side_by_side(
    drill: Callable[[_Case, threading.Event], _Result], cases: Sequence[_Case]
) -> list[_Result]:
    """Run each case in a thread. The event tells their labs to stop, on an error or Ctrl-C."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(cases)) as pool:
        try:
            return list(pool.map(lambda case: drill(case, stop), cases))
        finally:
            stop.set()


def run(command: click.Command) -> None:
    """Labs are removed on the way out, whatever ends the drill."""
    unwind_on_termination()
    try:
        command(prog_name=f"scripts/{command.name}")
    except (NvlError, TimeoutError) as error:
        say(f"{command.name}: {error}")
        sys.exit(1)
