"""Completion, the man pages, and the commands that the docs name."""

import re

import click

from drills import man
from pages import ROOT, blocks, run_here
from slurm_nvl.cli.main import cli


def test_completion_in_bash(tmp_path):
    ask = "COMP_WORDS=(slurm-nvl topology d); COMP_CWORD=2; _slurm_nvl_completion slurm-nvl"
    script = f'{blocks("admin/monitoring.md")[-1]}{ask}; echo "${{COMPREPLY[*]}}"'
    assert run_here(script, tmp_path).split() == ["diff", "discover"]


def test_man_pages_are_current():
    written = {path.name: path.read_text() for path in (ROOT / "man").iterdir()}
    assert written == man.pages(), "run scripts/man"
    assert man.HINTS_PAGE.read_text() == man.hints_page(), "run scripts/man"
    assert {"slurm-nvl-lab-up.1", "slurm-nvl-why.1", "nvl-sbatch.1", "nvl.yaml.5"} <= set(written)


def test_every_command_and_option_that_the_docs_name_exists():
    seen = 0
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")]:
        for line in re.findall(r"(?:^|`)slurm-nvl ([a-z][^`\n#|;>]*)", page.read_text(), re.M):
            command, words = (
                cli,
                line.partition(" -- ")[0].replace("[", " ").replace("]", " ").split(),
            )
            while isinstance(command, click.Group) and words:
                command = command.get_command(click.Context(command), words.pop(0))
            if command is None and line[0].islower() and " " in line and "--" not in line:
                continue  # a sentence that starts with the product's name
            known = {name for parameter in command.params for name in parameter.opts}
            assert {w.partition("=")[0] for w in words if w.startswith("--")} <= known, (page, line)
            seen += 1
    assert seen > 50
