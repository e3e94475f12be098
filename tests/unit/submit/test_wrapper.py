"""nvl-sbatch and nvl-salloc."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from examples import REQUESTS
from released import STORED_V1
from slurm_nvl.policy.segments import Limits
from slurm_nvl.submit import wrapper
from slurm_nvl.submit.policy import Policy, stored_form

PROGRAM = [sys.executable, "-c", "from slurm_nvl.submit.wrapper import main; main()"]


@pytest.fixture
def explain(capsys, tmp_path):
    def run(arguments, script=None):
        path = tmp_path / "job.sh"
        path.write_bytes(script or b"#!/bin/sh\ntrue\n")
        try:
            wrapper.main(["--nvl-explain=json", *shlex.split(arguments), str(path)])
        except SystemExit as stop:
            printed = capsys.readouterr()
            assert printed.out == ""
            return {"status": stop.code, "error": printed.err}
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("arguments", "nodes", "segment"),
    [
        ("-N1", 1, None),
        ("-N6", 6, 6),
        ("-N16", 16, 16),
        ("-N32", 32, 16),
        ("-N48", 48, 16),
        ("-N24", 24, 8),
        ("-N20", 20, 4),
        ("-N36", 36, 12),
        ("-N72", 72, 8),
        ("-N27", 27, 9),
        ("-N24 --nvl-ep 32", 24, 8),
        ("-N24 --nvl-tp 8", 24, 12),
        ("-N24 --nvl-tp 8 --nvl-cp 4", 24, 8),
        ("-N32 --nvl-tp 2 --nvl-ep 32", 32, 16),
        ("-N32 --nvl-tp 2 --nvl-etp 1 --nvl-ep 64", 32, 16),
        ("-N36 --nvl-full-rack", 36, 18),
        ("-N18 --nvl-tp 8", 18, 6),
        ("-N17 --nvl-tp 4", 17, 1),
        ("-N17", 17, 17),
        ("-N18", 18, 18),
        ("-N19", 19, None),
        ("-N37", 37, None),
        ("-N32 --segment=8", 32, 8),
        ("-N36 --segment=18", 36, 18),
        ("-N32 --nvl-ep 128 --nvl-off", 32, None),
        ("--gpus=128", 32, 16),
        ("-G gb200:128", 32, 16),
        ("--gpus=64 --gres=gpu:gb200:2", 32, 16),
        ("-n128 --gpus-per-task=1", 32, 16),
        ("-n128 --ntasks-per-node 4", 32, 16),
        ("-N24 --gpus-per-node=2 --nvl-tp=8", 24, 12),
        ("-vN 32", 32, 16),
        ("-J -N8 --nodes 32", 32, 16),
        ("-N8 --nodes=32", 32, 16),
        ("--part gpu -N1k", 1024, 16),
        ("-N2-8", 2, None),
        ("-N32 -w n[1-32]", 32, None),
        ("-n128", None, None),
        ("-N32 : -N16", 32, 16),
        ("-N32 -n24", 24, 8),
        ("-N2-64 --gpus=128", 32, 16),
        ("-n64 --tres-per-task=cpu=2,gres/gpu=2", 32, 16),
        ("-n256 --ntasks-per-gpu=2", 32, 16),
        ("-w n[1-24] --nvl-tp=8", 24, 12),
        ("--container-image ubuntu -N24 --spank-switch", 24, 8),
    ],
)
def test_segment(explain, arguments, nodes, segment):
    found = explain(arguments)
    assert (found["nodes"], found["segment"]) == (nodes, segment)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("-N20 --segment=16", 1, ["-N16 or -N32"]),
        ("-N20 --nvl-ep 32", 1, ["-N16 or -N24"]),
        ("-N32 --nvl-ep 128", 1, ["--nvl-off"]),
        ("-N24 --segment=12 --nvl-ep 32", 1, ["multiple of 8"]),
        ("-N32 --segment=32", 1, ["larger than a rack"]),
        ("--nvl-ep 32", 1, ["add --nodes"]),
        ("-N2 --nvl-borrow --no-requeue", 1, ["requeued"]),
        ("--nvl-borrow -N2 : -N2", 1, ["one component"]),
        ("-N2 --nvl-pe 4", 2, ["did you mean"]),
        ("-N2 --nvl-tp 0", 2, ["--nvl-tp", "from 1"]),
        ("-N many", 2, ["--nodes"]),
        ("-N 1-99999999999", 2, ["65536"]),
    ],
)
def test_refusal_names_a_way_out(explain, arguments, status, words):
    found = explain(arguments)
    assert found["status"] == status
    assert all(word in found["error"] for word in words), found


@pytest.mark.parametrize(
    ("asked", "given"),
    [("16-32", "16,32"), ("16-70", "16-65:16"), ("8-24", "8,24"), ("16,20,32", "16,32")],
)
def test_range_keeps_only_valid_sizes(explain, asked, given):
    assert f"--nodes={given}" in explain(f"-N{asked}")["command"]


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("-N20 --segment=16", 3),
        ("-N2 --gpus=16", 1),
        ("-N20 --nvl-ep 32", 2),
        ("-N32 --nvl-ep 128", 1),
        ("-N36 --nvl-ep 72", 2),
        ("-N24 --segment=12 --nvl-ep 32", 2),
        ("-N32 --segment=32", 1),
        ("-N2 --nvl-borrow --no-requeue", 1),
    ],
)
def test_refusal_gives_commands_that_work(explain, arguments, count):
    commands = explain(arguments)["error"].partition("These would work:\n")[2].splitlines()
    assert len(commands) == count
    for command in commands:
        assert "command" in explain(shlex.join(shlex.split(command)[1:-1]))


@pytest.mark.parametrize(
    ("header", "segment", "notice"),
    [
        ("--nodes=18\n#SBATCH --gpus-per-node=4\n#SBATCH --exclusive", 18, "has no spare"),
        ("-n 68\n#SBATCH --ntasks-per-node=4", 17, "has no spare"),
        ("--nodes=22\n#SBATCH --ntasks-per-node=1", 2, "consider -N16 or -N24"),
        ("--gpus=136", 2, "consider -N33 or -N36"),
        ("--nodes=24\n#SBATCH --segment=0", 8, None),
        ("-N32 --segment=4 --segment=00", 16, None),
        ("-N32 --segment=", 16, None),
    ],
)
def test_the_explanation_and_the_command_agree(explain, header, segment, notice):
    found = explain("", f"#!/bin/bash\n#SBATCH {header}\nsrun ./work\n".encode())
    assert (found["segment"], f"--segment={segment}" in found["command"]) == (segment, True)
    assert [notice in each for each in found["notices"]] == ([True] if notice else [])


def test_a_segment_from_the_environment_is_spelled_out(explain, monkeypatch):
    monkeypatch.setenv("SBATCH_SEGMENT_SIZE", "4")
    assert explain("-N32")["command"][1:-1] == ["-N32", "--segment=4"]
    assert explain("-N32 --segment=8")["command"][1:-1] == ["-N32", "--segment=8"]


def test_an_added_node_count_does_not_change_the_number_of_tasks(explain):
    assert "--ntasks=16" in explain("--gpus=32 --gpus-per-task=2")["command"]


@pytest.mark.parametrize("header", ["--nodes=20\n#SBATCH --segment=16", "--gpus=40 --segment 4"])
def test_a_scripts_segment_must_divide_its_nodes(explain, header):
    found = explain("", f"#!/bin/bash\n#SBATCH {header}\nsrun ./work\n".encode())
    assert (found["status"], "to divide the node count" in found["error"]) == (1, True)


@pytest.fixture
def slurm_of(monkeypatch, tmp_path):
    """Puts on PATH an sbatch that knows only its version, or none."""

    def install(version):
        monkeypatch.setenv("PATH", str(tmp_path))
        if version:
            (tmp_path / "sbatch").write_text(f'#!/bin/sh\n[ "$*" = --version ] && echo {version}\n')
            (tmp_path / "sbatch").chmod(0o755)

    return install


@pytest.mark.parametrize("release", ["24.11", "26.05"])
@pytest.mark.parametrize(("options", "rejected_by"), REQUESTS)
def test_explain_refuses_what_slurm_rejects(explain, slurm_of, release, options, rejected_by):
    """tests/cluster/test_submit.py holds the same table against Slurm itself."""
    slurm_of(f"slurm-wlm {release}.5")
    assert ("status" in explain(options)) == (release in rejected_by)


def test_without_slurm_explain_names_the_releases_that_would_reject(explain, slurm_of):
    slurm_of(None)
    (notice,) = explain("-N8 --segment=16")["notices"]
    assert notice.startswith("Slurm before 26.05 would reject this job, as --segment=16 is larger")


@pytest.mark.parametrize("mode", ["advise", "'off'"])
def test_slurms_own_rules_hold_in_every_mode(explain, monkeypatch, tmp_path, mode):
    (tmp_path / "nvl.yaml").write_text(f"submit: {{mode: {mode}}}")
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(tmp_path / "nvl.yaml"))
    assert "does not divide 20 nodes" in explain("-N20 --segment=16")["error"]
    assert "cannot share 94 GPUs" in explain("-N24 --segment=8 --gpus=94")["error"]


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (b"#!/bin/sh\r\n#SBATCH -N24\r\n", "DOS line breaks"),
        (b"#!/bin/sh\r#SBATCH -N24\r", "carriage returns"),
        (b"\xef\xbb\xbf#!/bin/sh\n#SBATCH -N24\n", "byte order mark"),
        (b"\n#!/bin/sh\n#SBATCH -N24\n", "does not start with #!"),
        (b"#!/bin/sh\n#SBATCH -N24\n\0", "NUL byte"),
        (b"#!/bin/sh\n#SBATCH -N24 -n96 --ntasks-per-node=2\n", "do not hold 96"),
        (b"#!/bin/sh\n#SBATCH -N24 --partiton=gpu\n", "would reject '--partiton', unless"),
    ],
)
def test_a_script_that_sbatch_would_reject_is_explained_with_a_warning(explain, script, warning):
    found = explain("", script)
    assert (found["segment"], [warning in each for each in found["notices"]]) == (8, [True])


def test_one_key_brings_back_the_refusal_of_a_whole_rack(explain, monkeypatch, tmp_path):
    (tmp_path / "nvl.yaml").write_text("submit: {one_rack: refuse}")
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(tmp_path / "nvl.yaml"))
    assert explain("-N18")["error"].count("\n  nvl-sbatch") == 3
    assert explain("-N18 --nvl-full-rack")["segment"] == 18


def test_settings_compiled_by_the_last_release_still_serve(explain, monkeypatch, tmp_path):
    config = shutil.copy(STORED_V1 / "nvl.yaml", tmp_path)
    compiled = bytes.fromhex((STORED_V1 / "nvl.yaml.compiled.hex").read_text())
    (tmp_path / "nvl.yaml.compiled").write_bytes(compiled)
    monkeypatch.setenv("SLURM_NVL_CONFIG", config)
    monkeypatch.setattr("slurm_nvl.config.load_config", None)
    assert explain("-N18")["segment"] == 18


def test_each_component_has_its_own_size_and_hints(explain):
    script = b"#!/bin/sh\n#SBATCH -N24\n#SBATCH hetjob\n#SBATCH -N24\n#NVL --nvl-tp=8\n"
    found = explain("", script)
    assert [part["segment"] for part in found["components"]] == [8, 12]
    assert found["command"][1:-1] == [
        *("--segment=8", "--extra=nvl:wrapped,told", ":"),
        *("--segment=12", "--extra=nvl:wrapped,told,tp=8"),
    ]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("salloc", "-K -N24 sh -N2 : x", "-K -N24 --segment=8 sh -N2 : x"),
        ("srun", "-W 5 -lN24 a -N2 : -N32 b", "-W 5 -lN24 --segment=8 a -N2 : -N32 --segment=16 b"),
        ("srun", "--jobid 7 -N17 --nvl-tp 8 a", "--jobid 7 -N17 a"),
    ],
)
def test_salloc_and_srun(capsys, tool, arguments, expected):
    wrapper.main(["--nvl-explain=json", *arguments.split()], tool)
    assert json.loads(capsys.readouterr().out)["command"] == [tool, *expected.split()]


def test_misspelled_variable_is_named(capsys, monkeypatch):
    monkeypatch.setenv("NVL_FULLRACK", "1")
    wrapper.main(["--nvl-explain", "--wrap=true"])
    assert "did you mean 'NVL_FULL_RACK'" in capsys.readouterr().err


def test_modes(explain, monkeypatch, tmp_path):
    config = tmp_path / "nvl.yaml"
    config.write_text("submit: {mode: advise, partition_modes: {a: enforce, b: off}}")
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(config))
    asked = [
        "-N32 -p a",
        "-N32 -p b,a",
        "-N32 -p b",
        "-N32 -p c",
        "-N20 --nvl-ep 32 -p c",
        "-N8 -pb --nvl-tp 8",
    ]
    assert [explain(arguments)["segment"] for arguments in asked] == [16, 16, *[None] * 4]
    notices = [" ".join(explain(arguments)["notices"]) for arguments in asked[2:]]
    assert notices[:2] == ["", "advice: this job would get --segment=16"]
    assert ("would be refused" in notices[2], "is off" in notices[3]) == (True, True)


def test_stored_policy_is_used_only_while_the_config_is_unchanged(explain, monkeypatch, tmp_path):
    config, stored = tmp_path / "nvl.yaml", tmp_path / "nvl.yaml.compiled"
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(config))
    config.write_text("rack: {spares: 14}")
    stored.write_bytes(stored_form(Policy(Limits(slice=8), {}, None), config.read_bytes()))
    assert explain("-N32")["segment"] == 8
    config.write_text("rack: {spares: 16}")
    assert explain("-N32")["segment"] == 2
    stored.write_bytes(b"damaged")
    assert explain("-N32")["segment"] == 2


def test_odd_size_gets_a_notice(explain):
    assert "-N16 or -N20" in explain("-N19")["notices"][0]
    assert "--segment=1" in explain("-N53")["notices"][0]


def test_command_line_beats_environment_beats_script(explain, monkeypatch):
    script = b"#!/bin/sh\n#SBATCH -J 'a b' --nodes=24 # -N2\n#NVL --nvl-tp=8\ntrue\n#SBATCH -N2\n"
    assert explain("", script)["segment"] == 12
    assert explain("", script.replace(b"\n", b"\r\n"))["segment"] == 12
    monkeypatch.setenv("NVL_TP", "32")
    assert explain("", script)["segment"] == 8
    assert explain("--nvl-tp 8", script)["segment"] == 12


@pytest.mark.parametrize(
    "line",
    ["#NVL --nvl-pe=2", "#NVL ep=2", "#SBATCH --nvl-ep=2", "x\n#NVL --nvl-off"],
)
def test_bad_script_line_is_named(explain, line):
    found = explain("-N2", f"#!/bin/sh\n{line}\n".encode())
    assert f"job.sh:{2 + line.count(chr(10))}:" in found["error"]


def test_site_settings(explain, monkeypatch, tmp_path):
    config = tmp_path / "nvl.yaml"
    config.write_text(
        "partitions: {gpu: , half: {nodes: 9, spares: 1}}\ndefault_partition: gpu\n"
        "submit: {allow_full_rack: no, declared_segment: smallest}\n"
    )
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(config))
    asked = ["-N32", "-N32 -p half", "-N32 -p gpu,half", "-N32 -p cpu", "-N32 --nvl-tp 8"]
    assert [explain(arguments)["segment"] for arguments in asked] == [16, 8, 8, None, 2]
    assert explain("-N36 --segment=18")["status"] == explain("-N36 --nvl-full-rack")["status"] == 1


def test_sbatch_gets_the_words_the_script_and_the_last_word(tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text('#!/bin/sh\nprintf "%s\\n" "$@"; cat; exit 7\n')
    sbatch.chmod(0o755)
    shim = tmp_path / "first" / "sbatch"
    shim.parent.mkdir()
    shim.write_text('#!/bin/sh\nexec /nowhere/nvl-sbatch "$@"\n')
    shim.chmod(0o755)
    environment = os.environ | {"PATH": f"{shim.parent}:{tmp_path}:{os.environ['PATH']}"}

    def run(*arguments, stdin=""):
        done = subprocess.run(
            [*PROGRAM, *arguments], input=stdin, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout.splitlines()

    piped = "#!/bin/sh\n#SBATCH -N32\n"
    assert run("--odd=$x y", stdin=piped) == (
        7,
        ["--odd=$x y", "--segment=16", *piped.splitlines()],
    )
    assert run("--nvl-borrow", "--extra", "mine", "-N1", str(sbatch), "--nvl-tp", "-N2")[1] == [
        *(
            "--extra",
            "mine",
            "-N1",
            "--extra=mine nvl:wrapped,told,borrow=1",
            str(sbatch),
            "--nvl-tp",
            "-N2",
        )
    ]


def test_wrapper_imports_no_heavy_library():
    code = "import sys, slurm_nvl.submit.wrapper; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "slurm_nvl.policy.segments" in loaded
    assert loaded.isdisjoint({"click", "rich", "yaml", "ClusterShell", "dataclasses"})
