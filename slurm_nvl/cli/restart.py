"""The restart command."""

from __future__ import annotations

import os
import pwd
import time

import click

from slurm_nvl.cli import common
from slurm_nvl.cli.why import job_argument
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import NvlError, SlurmError, UsageError
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.protocol import JobRequest
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.model.spans import span
from slurm_nvl.policy.requests import can_swap, next_restart
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.slurm.own_job import OwnJob


@click.command()
@job_argument
@click.option(
    "--without", metavar="NODE", default="", help="Replace this node, such as a straggler."
)
@common.config_option
def restart(job: str, without: str) -> None:
    """Restart your running job at once, in its racks and for the time that it has left."""
    config = common.config()
    slurm = OwnJob(config.daemon.command_timeout, config.daemon.wake_port)
    found = slurm.find(job)
    if found is None:
        raise NvlError(f"Slurm shows you no job {job}: name one of your own that 'squeue' lists")
    if job == found.array:
        raise UsageError(f"job {job} is an array: name one task, such as {found.handle}")
    _require_possible(found, without, config)
    racks = slurm.racks(found.ran_on)
    swaps = can_swap(found, without, Snapshot(time.time(), racks, {}, {}))
    if not swaps:
        _require_requeue(found, config)
    if config.daemon.observe_only or slurm.reservations().pause is not None:
        raise NvlError("slurm-nvl takes no action at present: use 'scontrol requeue'")
    is_the_owner = found.user == pwd.getpwuid(os.getuid()).pw_name
    cause = Cause.OWNER if is_the_owner else Cause.ADMINISTRATOR
    try:
        slurm.request(found, JobRequest(found.started, cause, int(time.time()), without))
    except SlurmError as error:
        if not is_the_owner:
            raise NvlError(f"job {job} is {found.user}'s, and only its owner may ask") from error
        raise
    doing = f"have a standby take the rank of {without}" if swaps else "requeue it"
    click.echo(f"The daemon is asked to {doing}. 'slurm-nvl why {job}' shows what comes of that.")


def _require_possible(job: Job, without: str, config: Config) -> None:
    if job.state != "RUNNING" or job.failing:
        state = "ending" if job.failing else job.state
        raise NvlError(f"job {job.handle} is {state}, and only a running job can be restarted")
    if not config.manages(job.partitions):
        raise NvlError("slurm-nvl does not manage that job's partition: use 'scontrol requeue'")
    nodes = job.nodes.difference(job.swaps.left)
    if without and without not in nodes:
        raise UsageError(f"job {job.handle} has no node {without!r}: name one of {brief(nodes)}")
    if without in job.required:
        raise UsageError(f"job {job.handle} asked for {without} by --nodelist: leave --without out")


def _require_requeue(job: Job, config: Config) -> None:
    if obstacle := restart_obstacle(job, config):
        raise NvlError(f"job {job.handle} cannot be restarted, as {obstacle}")
    if (left := next_restart(job, config) - time.time()) > 0:
        raise NvlError(
            f"job {job.handle} has only just been restarted: ask again in {span(left + 1)}"
        )
