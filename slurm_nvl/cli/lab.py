"""lab: a real Slurm cluster on this machine."""

from __future__ import annotations

import os
import signal

import click

from slurm_nvl.cli import common
from slurm_nvl.lab import layout, roots, services
from slurm_nvl.lab.lab import FAULTS, SERVICE_VERBS, Lab

_VM_RACKS, _VM_RACK_SIZE = 1, 4  # each node costs much under emulation

_named = click.option(
    "--name",
    "cluster",
    default="default",
    envvar="SLURM_NVL_LAB",
    show_default=True,
    show_envvar=True,
    callback=lambda context, option, name: Lab(name),
    help="Which lab; several can be up at once.",
)


@click.group()
def lab() -> None:
    """A real Slurm cluster on this machine, with no GPU. It needs root, or Docker."""


@lab.command()
@click.option(
    "--racks",
    type=click.IntRange(1, layout.MAX_RACKS),
    help=f"[default: {layout.Spec.racks}, or {_VM_RACKS} in a virtual machine]",
)
@click.option(
    "--rack-size",
    type=click.IntRange(2, layout.SHAPE.nodes),
    help="Nodes in each rack. A smaller rack has one spare. "
    f"[default: {layout.Spec.rack_size}, or {_VM_RACK_SIZE} in a virtual machine]",
)
@click.option(
    "--slurm", type=click.Choice(list(roots.SUITES)), default=layout.Spec.release, show_default=True
)
@click.option("--stock", is_flag=True, help="Block topology alone, without slurm-nvl.")
@click.option("--accounting", is_flag=True, help="With slurmdbd and MariaDB.")
@click.option(
    "--site",
    type=click.Choice(layout.SITES),
    default=layout.Spec.site,
    show_default=True,
    help="A production site has several users and partitions, limits, preemption, "
    "and a network for each node. "
    "A configless one has nodes that get Slurm's files from the controller.",
)
@click.option(
    "--runtime",
    type=click.Choice(layout.RUNTIMES),
    default=layout.Spec.runtime,
    show_default=True,
    help="Namespaces need Linux and root. So does a virtual machine, "
    "which has systemd, cron and cgroups.",
)
@click.option(
    "--slurm-from",
    metavar="DIR",
    help="Run your own build of Slurm, which is installed under this prefix. "
    "--slurm then only chooses the Debian system under it.",
)
@_named
def up(
    racks: int | None,
    slurm: str,
    stock: bool,
    accounting: bool,
    runtime: str,
    cluster: Lab,
    site: str = layout.Spec.site,
    slurm_from: str | None = None,
    rack_size: int | None = None,
) -> None:
    """Boot a cluster, building its Slurm first if that is not cached."""
    common.unwind_on_termination()
    prefix = "" if slurm_from is None else os.path.abspath(slurm_from)
    spec = layout.Spec(
        racks or (_VM_RACKS if runtime == "vm" else layout.Spec.racks),
        slurm,
        stock,
        accounting,
        runtime=runtime,
        site=site,
        slurm_from=prefix,
        rack_size=rack_size or (_VM_RACK_SIZE if runtime == "vm" else layout.Spec.rack_size),
    )
    with common.progress() as show:
        version = cluster.up(spec, show)
    click.echo(f"lab {cluster.name} is up: Slurm {version}, {len(spec.nodes)} nodes")


@lab.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--root", is_flag=True, help=f"As root, not as the user '{layout.USER}'.")
@click.option("--user", default=layout.USER, help="As another of a production site's users.")
@_named
@click.argument("command", nargs=-1, required=True)
def execute(root: bool, cluster: Lab, command: tuple[str, ...], user: str = layout.USER) -> None:
    """Run a command in the lab."""
    line = cluster.command(command, root, terminal=os.isatty(0) and os.isatty(1), user=user)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(line[0], line)


@lab.command()
@click.argument("node")
@click.option(
    "--how",
    type=click.Choice(FAULTS),
    default=FAULTS[0],
    show_default=True,
    help="A fatal Xid, a power cut, a freeze, a rack's switch fault, a GPU that vanishes, "
    "or tasks that freeze while slurmd answers. On the production site, also a silent cut: "
    "of the whole network, of the path to the controller, or of what comes in or goes out.",
)
@_named
def fail(node: str, how: str, cluster: Lab) -> None:
    """Break a node, or the rack that NODE names with --how switch or a cut."""
    cluster.fail(node, how)


@lab.command()
@click.argument("node")
@_named
def reconnect(node: str, cluster: Lab) -> None:
    """End the cuts of a node, or of each node of a rack, and reboot nothing."""
    cluster.reconnect(node)


@lab.command()
@click.argument("node")
@click.option("--no-resume", is_flag=True, help="Leave it to the daemon to bring the node back.")
@_named
def repair(node: str, no_resume: bool, cluster: Lab) -> None:
    """Reboot a node, or each node of a rack, and resume it."""
    cluster.repair(node, resume=not no_resume)


@lab.command()
@click.argument("verb", type=click.Choice(SERVICE_VERBS))
@click.argument("which", metavar="SERVICE", type=click.Choice(services.NAMES))
@_named
def service(verb: str, which: str, cluster: Lab) -> None:
    """Start or end munged, slurmctld, the daemon or the watcher."""
    cluster.service(which, verb)


@lab.command()
@_named
def down(cluster: Lab) -> None:
    """End the cluster and delete its files."""
    if not cluster.down():
        common.say(f"lab {cluster.name} was not up")
