"""scripts/man: writes man/ from the commands' help and the page of settings, and that of hints."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import click
from click_man.core import generate_man_page

import slurm_nvl
from slurm_nvl.cli.main import cli
from slurm_nvl.model.hints import HINTS
from slurm_nvl.submit.explain import help_for

ROOT = Path(__file__).parents[2]
HINTS_PAGE = ROOT / "docs/reference/hints.md"


def _head(name: str, section: int) -> str:
    """With no date, so that a page changes only when its text does."""
    return f'.TH "{name.upper()}" "{section}" "" "slurm-nvl {slurm_nvl.__version__}"\n'


def _verbatim(text: str) -> str:
    escaped = text.rstrip().replace("\\", "\\e").replace("-", "\\-")
    return ".nf\n" + re.sub(r"^(?=[.'])", r"\\&", escaped, flags=re.M) + "\n.fi\n"


def _commands(context: click.Context) -> Iterator[tuple[str, str]]:
    name, group = context.command_path.replace(" ", "-"), context.command
    children = {}
    if isinstance(group, click.Group):
        found = {word: group.get_command(context, word) for word in group.list_commands(context)}
        children = {word: command for word, command in found.items() if command}
        # click-man reads this, which a group that loads its commands late leaves empty.
        context.command = click.Group(group.name, children, params=group.params, help=group.help)
    body = generate_man_page(context).partition("\n")[2]
    yield f"{name}.1", _head(name, 1) + body.rstrip() + "\n"
    for word, command in children.items():
        yield from _commands(click.Context(command, context, word))


def pages() -> dict[str, str]:
    found = dict(_commands(click.Context(cli, info_name="slurm-nvl")))
    for tool in ("sbatch", "salloc", "srun"):
        found[f"nvl-{tool}.1"] = (
            f"{_head(f'nvl-{tool}', 1)}.SH NAME\nnvl-{tool} \\- {tool}, with rack-sized segments\n"
            f".SH DESCRIPTION\n{_verbatim(help_for(tool))}.SH SEE ALSO\n{tool}(1)\n"
        )
    manual = (ROOT / "docs/reference/configuration.md").read_text().partition("\n")[2]
    body = ""
    for index, part in enumerate(re.split(r"```yaml\n(.*?)```", manual, flags=re.S)):
        body += _verbatim(part) if index % 2 else _prose(part)
    name = ".SH NAME\nnvl.yaml \\- the configuration of slurm-nvl\n.SH DESCRIPTION\n"
    return found | {"nvl.yaml.5": _head("nvl.yaml", 5) + name + body}


def _prose(text: str) -> str:
    plain = re.sub(r"\[(.*?)]\(.*?\)", r"\1", text.replace("`", "")).strip()
    plain = re.sub(r"^## (.*)\n\n", lambda found: f".SH {found[1].upper()}\n", plain, flags=re.M)
    return ".PP\n" + plain.replace("-", "\\-").replace("\n\n", "\n.PP\n") + "\n.PP\n"


def hints_page() -> str:
    rows = (f"| `{hint.usage}` | `{hint.variable}` | {hint.help} |\n" for hint in HINTS.values())
    return (
        "# Hints\n\n"
        "Give a hint as a flag of `nvl-sbatch`, `nvl-salloc` or `nvl-srun`, as a variable, or on\n"
        "a `#NVL` line of the script. A flag wins over a variable, and that over a line.\n\n"
        f"| Flag | Variable | Meaning |\n|---|---|---|\n{''.join(rows)}"
    )


if __name__ == "__main__":
    HINTS_PAGE.write_text(hints_page())
    folder, wanted = ROOT / "man", pages()
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.[15]"):
        old.unlink()
    for file, text in wanted.items():
        (folder / file).write_text(text)
