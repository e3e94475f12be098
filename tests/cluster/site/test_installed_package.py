"""The tutorial, run by a package that was installed outside the checkout."""

import os
import shutil
import sys
import tarfile
import zipfile

import pytest

from pages import ROOT, blocks, run_here
from slurm_nvl.lab.lab import Lab

SOURCES = ("setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE")
GIT = "git init -q . && git add . && git -c user.name=test -c user.email=test@invalid commit -qm x"


@pytest.mark.parametrize("form", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_installed_package_runs_the_tutorial(form, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in ("slurm_nvl", "man"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, source)
    if form == "wheel":
        files = {str(path.relative_to(source)) for path in source.glob("slurm_nvl/**/*.*")}
        run_here("python -m build --outdir ../dist", source)  # the wheel is made from the sdist
        (what,), (sdist,) = tmp_path.glob("dist/*.whl"), tmp_path.glob("dist/*.tar.gz")
        assert files <= set(zipfile.ZipFile(what).namelist())
        with tarfile.open(sdist) as archive:
            assert any(name.endswith("man/nvl.yaml.5") for name in archive.getnames())
    else:
        run_here(GIT, source)
        what = f"git+{source.as_uri()}"
    install = f"{sys.executable} -m pip --python {venv}/bin/python install -q --no-compile {what}"
    run_here(f"{sys.executable} -m venv --without-pip {venv} && {install}", tmp_path, PYTHONPATH="")
    shutil.rmtree(source)

    lab, script = Lab(f"test-{os.urandom(4).hex()}"), "".join(blocks("admin/tutorial.md"))
    if form == "git":
        script = script.replace("lab up", "lab up --slurm 26.05")
    where = "python -c 'import slurm_nvl; print(slurm_nvl.__file__)'\n"
    try:
        path = f"{venv}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        variables = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", "SLURM_NVL_LAB": lab.name}
        said = run_here(where + script, tmp_path, path, **variables)
    finally:
        lab.down()

    assert said.startswith(str(venv))
    racks = "16 in rack r02, 16 in rack r03"
    for line in (racks, "r02 ####X###########", "requeue job 1", "2,037"):
        assert line in said
