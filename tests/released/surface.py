"""Describes the installed package's commands and output, in a form that can be compared."""

import json
import re

import click


def commands(command, line="slurm-nvl"):
    """By command line: its options, each with its choices, and its arguments."""
    words = [
        " ".join([name, *map(str, getattr(parameter.type, "choices", ()))])
        for parameter in command.params
        for name in (*parameter.opts, *parameter.secondary_opts)
    ]
    found = {line: sorted(words)}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= commands(command.get_command(context, name), f"{line} {name}")
    return found


def key_paths(value, prefix=""):
    """Such as "racks[].name". Keys that are node names or job ids are data, and are left out."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    found = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        if not re.fullmatch(r"r\d\d(n\d\d)?|\d+", key):
            path = f"{prefix}.{key}".lstrip(".")
            found |= {path, *key_paths(item, path)}
    return found


JSON_COMMANDS = (
    "slurm-nvl status --json",
    "slurm-nvl why 1 --json",
    "slurm-nvl events --json",
    "slurm-nvl defrag --json",
    "slurm-nvl doctor --json",
    "slurm-nvl topology diff --json",
    "slurm-nvl topology apply --dry-run --json",
    "slurm-nvl health check --kernel-log /var/log/kernel/r02n05 --json",
    "slurm-nvl capacity --racks 4 --json",
    "slurm-nvl simulate --racks 4 --days 1 --seeds 2 --workers 1 --json",
    "nvl-sbatch -N32 --nvl-ep=32 --nvl-explain=json --wrap true",
    "srun -N2 sh -c 'test $SLURM_PROCID != 0 || slurm-nvl verify --json'",
)


def outputs(cluster):
    """JSON keys, and metrics with their labels, from a lab whose job 1 has been recovered."""
    found = {}
    for line in JSON_COMMANDS:
        done = cluster.attempt("sh", "-c", line, root=True)
        assert done.stdout, (line, done.stderr)
        found[line] = sorted(key_paths(json.loads(done.stdout)))
    samples = re.findall(r"^nvl_\S+", cluster.run("slurm-nvl", "metrics", root=True), re.M)
    found["slurm-nvl metrics"] = sorted({re.sub('="[^"]*"', "", sample) for sample in samples})
    log = cluster.read("/var/log/slurm/daemon.out").splitlines()
    records = [json.loads(line) for line in log if line.startswith("{")]
    found["the daemon's log"] = sorted(key_paths(records))
    return found
