"""Describes the installed package's names, commands and output, in a form that can be compared."""

import ast
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import click

_PLAIN = (bool, int, float, str, type(None))


def parameters(function):
    """Such as ["a", "b=1", "*", "c=..."]. Only plain defaults are spelled out."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in found):
            found.append("*")
        default = ""
        if parameter.default is not parameter.empty:
            default = f"={parameter.default!r}" if type(parameter.default) in _PLAIN else "=..."
        found.append(stars + parameter.name + default)
    return found


def describe(value):
    """The parameters of a function, or a class's members. A constant gives None."""
    if inspect.isclass(value) and value.__module__.startswith("slurm_nvl"):
        ours = [base for base in value.__mro__ if base.__module__.startswith("slurm_nvl")]
        names = {name for base in ours for name in vars(base) if not name.startswith("_")}
        members = {name: describe(inspect.getattr_static(value, name)) for name in sorted(names)}
        if dataclasses.is_dataclass(value):
            members |= {field.name: None for field in dataclasses.fields(value)}
        if any("__init__" in vars(base) or "__new__" in vars(base) for base in ours):
            members["()"] = parameters(value)
        return members
    function = getattr(value, "__func__", getattr(value, "__wrapped__", value))
    return parameters(function) if inspect.isfunction(function) else None


def names(package):
    """By module: every name without an underscore that the module itself defines."""
    found = {}
    for path in sorted(Path(package.__file__).parent.rglob("*.py")):
        parts = path.relative_to(Path(package.__file__).parents[1]).with_suffix("").parts
        if parts[-1] != "__main__":
            name = ".".join(parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            found[name] = {each: describe(getattr(module, each)) for each in _defined(path, module)}
    return found


def _defined(path, module):
    found = list(getattr(module, "__all__", ()))
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            found.append(statement.name)
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            targets = getattr(statement, "targets", None) or [statement.target]
            found += [n.id for each in targets for n in ast.walk(each) if isinstance(n, ast.Name)]
    return sorted(name for name in found if not name.startswith("_"))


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
