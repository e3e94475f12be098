"""topology generate, discover, diff, apply and rollback."""

from __future__ import annotations

import dataclasses
import json
import shutil
from pathlib import Path

import click

from slurm_nvl.cli import common, inventory_options
from slurm_nvl.cli.inventory_options import Sources
from slurm_nvl.files.text import read_text, write_text
from slurm_nvl.inventory import from_yaml
from slurm_nvl.model.errors import FileError, HostlistError, TopologyError, UsageError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.racks import Inventory, Topology, cut_to, homes
from slurm_nvl.slurm.commands import OLDEST, CommandBackend, installed_version
from slurm_nvl.topology import (
    diff as differences,
    discover as discovery,
    layout,
    lint,
    parse,
    render,
    store,
)
from slurm_nvl.topology.apply import PATIENCE, Installer, Outcome
from slurm_nvl.topology.cluster import Cluster

_FORMS = click.Choice(["conf", "yaml"])
_YAML_SUFFIXES = (".yaml", ".yml")

_files = click.argument("files", metavar="[FILE]...", type=common.FILE, nargs=-1)
_output = click.option("-o", "--output", type=common.FILE, help="Write here, not to the screen.")
_dry_run = click.option("--dry-run", is_flag=True, help="Only say what would change.")


@click.group()
def topology() -> None:
    """Turn a rack inventory into Slurm's block topology.

    A FILE is YAML, JSON or CSV, saved nvidia-smi output or a folder of it, a node list from
    Kubernetes or a cloud, or a topology file. The default is the config's topology.inventory.
    """


def _cluster(folder: Path) -> Cluster:
    return Cluster(folder, CommandBackend(PATIENCE), installed_version())


def _warn(messages: list[str]) -> None:
    for message in messages:
        common.say(f"warning: {message}")


def _emit(text: str, output: Path | None, sources: Sources) -> None:
    if output is None or str(output) == "-":
        click.echo(text, nl=False)
    elif output.is_file() and any(map(output.samefile, sources.paths)):
        raise UsageError(f"{output} is an inventory, and would be lost: name another output")
    else:
        write_text(output, text)


@topology.command()
@_files
@click.option(
    "--format",
    "form",
    type=_FORMS,
    help="topology.conf or topology.yaml. [default: by the name of the output, else conf]",
)
@_output
@click.option(
    "--slurm",
    "release",
    metavar="RELEASE",
    type=common.release,
    help="The release that is to load it. [default: the one installed here, else 24.11]",
)
@click.option("--installed", type=common.FILE, help="A topology whose names and order to keep.")
@click.option("--strict", is_flag=True, help="Write nothing if there is a warning.")
@inventory_options.with_sources
def generate(
    sources: Sources,
    form: str | None,
    output: Path | None,
    release: tuple[int, ...] | None,
    installed: Path | None,
    strict: bool,
) -> None:
    """Write the topology for an inventory. Needs no Slurm."""
    inventory = sources.read()
    as_yaml = form == "yaml" if form else bool(output and output.suffix in _YAML_SUFFIXES)
    version = release or (installed_version() if shutil.which("sinfo") else OLDEST)
    version = max(version, lint.FLEXIBLE) if as_yaml else version
    before = Topology()
    if installed:
        parser = parse.parse_yaml if installed.suffix in _YAML_SUFFIXES else parse.parse_conf
        before = parser(installed, read_text(installed))
    made, findings = layout.propose(inventory, sources.config, version, before)
    if output and output.name == store.CONF and output.with_name(store.YAML).exists():
        findings.append(lint.warning(f"from Slurm 25.05 on, {store.YAML} beside it shadows it"))
    if strict:
        findings = [finding._replace(level=lint.Level.ERROR) for finding in findings]
    _warn(lint.enforce(findings, force=True))
    _emit(render.render_yaml(made) if as_yaml else render.render_conf(made), output, sources)


@topology.command()
@_files
@click.option("--nodes", help="The nodes to ask. [default: those of FILE, else Slurm's]")
@click.option("--remote-shell", help="How to run a command on {node}. [default: ssh]")
@click.option(
    "--timeout", "answer_within", type=click.FloatRange(0.1, 3600), help="Seconds for each node."
)
@_output
@click.option("--apply", "applying", is_flag=True, help="Install the result, as apply does.")
@common.force_option
@common.slurm_dir_option
@inventory_options.with_sources
def discover(
    sources: Sources,
    nodes: str | None,
    output: Path | None,
    applying: bool,
    force: bool,
    slurm_dir: Path,
) -> int:
    """Ask the nodes which NVLink domain they are in, and print the inventory that gives.

    Exit status 1 if a rack's node is silent, or is not where the inventory, or else the installed
    topology, has it.
    """
    common.unwind_on_termination()
    expected, asked = _to_discover(sources, nodes, slurm_dir)
    with common.counter(f"Asking {len(asked)} nodes", len(asked)) as advance:
        answers = discovery.ask(asked, sources.config.topology, advance)
    found = discovery.compare(expected, answers)
    _warn(found.silences + found.disagreements)
    if not (applying and answers.domains):
        _warn(list(discovery.grouped(found.inventory.unplaced)))
    if not answers.domains:
        raise TopologyError("no node named its NVLink domain, so nothing was written or changed")
    if output or not applying:
        _emit(from_yaml.render(found.inventory.racks), output, sources)
    if applying:
        if found.disagreements:
            lint.enforce([lint.Finding(lint.Level.RISK, "some trays are not where listed")], force)
        installer = Installer(_cluster(slurm_dir), common.say, force)
        _show(installer.apply(found.inventory, sources.config))
    return int(bool(found.silences or found.disagreements))


def _to_discover(sources: Sources, nodes: str | None, folder: Path) -> tuple[Inventory, set[str]]:
    """Return the inventory to compare the answers with, and the nodes to ask."""
    try:
        asked = set(expand(nodes or ""))
    except HostlistError as error:
        raise UsageError(f"--nodes: {error}") from None
    standalone = sources.named or (asked and not (folder / "slurm.conf").exists())
    cluster = None if standalone else _cluster(folder)
    expected = Inventory((), sources.config.topology.block_sizes)
    if sources.paths:
        expected = sources.read()
        _warn(list(expected.notes))
    elif cluster:
        expected = dataclasses.replace(
            expected, racks=cut_to(cluster.installed.blocks, cluster.known)
        )
    if not asked:
        asked = {*homes(expected.racks), *expected.unplaced}
        for node in cluster.nodes.values() if cluster else ():
            if sources.config.shapes_of(node.partitions):
                asked.add(node.name)
    return expected, asked


@topology.command()
@_files
@common.json_option
@common.slurm_dir_option
@inventory_options.with_sources
def diff(sources: Sources, as_json: bool, slurm_dir: Path) -> int:
    """Compare the inventory, the topology file and the controller. Exit status 1 on drift."""
    cluster = _cluster(slurm_dir)
    file = store.in_use(slurm_dir, cluster.version)
    try:
        filed = file.topology()
    except FileError as error:
        _warn([str(error)])
        filed = Topology()
    wanted = filed
    if sources.paths:
        wanted, findings = cluster.propose(sources.read(), sources.config)
        _warn([finding.text for finding in findings])
    in_file, in_live = differences.changes(filed, wanted), differences.changes(cluster.live, filed)
    jobs = differences.touched(cluster.running, cluster.live, wanted)
    drift = bool(in_file or in_live)
    if as_json:
        click.echo(
            json.dumps({"drift": drift, "file": in_file, "controller": in_live, "jobs": jobs})
        )
    elif drift:
        _section(f"To match the inventory, {file.path} must:", in_file)
        _section(f"To match {file.path}, the controller must:", in_live)
        _jobs(jobs)
    elif sources.paths:
        click.echo("The inventory, the file and the controller agree.")
    else:
        click.echo("The file and the controller agree.")
    return int(drift)


@topology.command()
@_files
@click.option("--format", "form", type=_FORMS, help="The file to write. [default: the one in use]")
@_dry_run
@common.force_option
@common.json_option
@common.slurm_dir_option
@inventory_options.with_sources
def apply(
    sources: Sources, form: str | None, dry_run: bool, force: bool, as_json: bool, slurm_dir: Path
) -> None:
    """Install an inventory's topology in the running cluster, or leave the cluster as it was."""
    common.unwind_on_termination()
    inventory = sources.read()
    installer = Installer(_cluster(slurm_dir), common.say, force, dry_run)
    _show(installer.apply(inventory, sources.config, form), dry_run, as_json)


@topology.command()
@_dry_run
@common.force_option
@common.json_option
@common.slurm_dir_option
@common.config_option
def rollback(dry_run: bool, force: bool, as_json: bool, slurm_dir: Path) -> None:
    """Go back to the topology before the last change. Each use goes one further back."""
    common.unwind_on_termination()
    _show(Installer(_cluster(slurm_dir), common.say, force, dry_run).rollback(), dry_run, as_json)


def _show(outcome: Outcome, dry_run: bool = False, as_json: bool = False) -> None:
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(outcome) | {"dry_run": dry_run}, default=str))
        return
    _section("Changes:", outcome.changes)
    _jobs(outcome.jobs)
    if outcome.writes:
        kept = f"; the old one is {outcome.backup.name}" if outcome.backup else ""
        click.echo(f"{'Would write' if dry_run else 'Wrote'} {outcome.path}{kept}.")
    if outcome.reconfigures:
        click.echo("Would reconfigure Slurm." if dry_run else "The controller has the new blocks.")
    elif not outcome.writes:
        click.echo("No change.")


def _jobs(jobs: dict[str, str]) -> None:
    lines = [f"job {job} on {nodes}" for job, nodes in jobs.items()]
    _section("Running jobs whose nodes change block (they run on):", lines)


def _section(title: str, lines: list[str]) -> None:
    if lines:
        click.echo("\n  ".join([title, *lines]))
