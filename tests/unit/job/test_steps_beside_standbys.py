"""Where the steps of a job with standbys run, and what their tasks are told."""

import os
import random
import subprocess

import pytest

from slurm_nvl.job import claims as claims_module
from slurm_nvl.job.claims import Claims, locked_claims
from slurm_nvl.job.launch import Launcher, StepRequest
from slurm_nvl.job.plain_step import PlainStep, place
from slurm_nvl.job.variables import Seen, for_the_script, seen_by_the_script
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.hostlist import expand, fold_in_order
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.policy.swaps.choice import choose_ranks
from slurm_nvl.slurm.output import shown_steps

SEEN = Seen(expand("n[1-4]"), expand("n[1-5]"))


def test_a_list_keeps_its_order():
    assert fold_in_order(["n17", "n02", "n03", "n04", "m9", "m10", "x"]) == "n[17,02-04],m9,m10,x"
    chance, names = random.Random(0), [*expand("a[8-11],b[08-11],7,c,r1n[1-3]")]
    for _ in range(200):
        some = chance.sample(names, chance.randrange(1, len(names)))
        assert list(expand(fold_in_order(some))) == some


def test_the_script_is_told_of_its_working_nodes_and_its_own_job_alone():
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-5]", "SLURM_NTASKS": "10"}
    job |= {"SLURM_TASKS_PER_NODE": "2(x5)", "SLURM_JOB_CPUS_PER_NODE": "8(x2),4,8(x2)"}
    told = for_the_script(job, ["n1", "n3", "n4", "n5"], 1, False)
    assert (told["SLURM_NODELIST"], told["SLURM_NNODES"]) == ("n[1,3-5]", "4")
    assert (told["SLURM_NTASKS"], told["SLURM_JOB_CPUS_PER_NODE"]) == ("8", "8,4,8(x2)")
    assert seen_by_the_script(told) == Seen(expand("n[1,3-5]"), SEEN.held)
    assert seen_by_the_script(told | {"SLURM_JOB_ID": "8"}) is None  # a job that it has submitted


@pytest.mark.parametrize(
    ("count", "taken", "chosen"),
    [
        (2, [], [0, 1]),
        (2, [0, 1], [2, 3]),
        (2, [0, 1, 2], [4, 5]),
        (8, [], range(8)),
        (8, [0], range(4, 12)),
        (4, [0, 4, 8], [1, 2, 3, 5]),
        (4, range(10), [0, 1, 2, 3]),
    ],
)
def test_a_step_takes_free_ranks_in_one_rack_if_it_can(count, taken, chosen):
    rack_of = {rank: f"r{rank // 4}" for rank in range(12)}
    assert choose_ranks(count, range(12), set(taken), rack_of) == list(chosen)


def test_plain_steps_take_the_least_used_nodes():
    claims = Claims()
    placed = [place(PlainStep(pid, 0, 4, 2, "", ""), SEEN, SEEN.working, claims) for pid in (1, 2)]
    assert placed == [("exclude", "n3,n4,n5"), ("exclude", "n1,n2,n5")]
    whole = PlainStep(3, 4, 4, 0, "", "")
    assert place(whole, SEEN, SEEN.working, claims) == ("exclude", "n5")
    assert place(whole, SEEN, ["n1", "n5", "n3", "n4"], Claims()) == ("nodelist", "n1,n5,n3,n4")
    with pytest.raises(UsageError, match="the job has 4"):
        place(whole._replace(least_nodes=5), SEEN, SEEN.working, claims)


def test_a_claim_lasts_as_long_as_its_process_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(claims_module, "claims_file", lambda _: str(tmp_path / "claims"))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as srun:
        with locked_claims({}) as claims:
            claims.add(srun.pid, ["n1"])
        with locked_claims({}) as claims:
            assert [claim.nodes for claim in claims.live] == [["n1"]]
    with locked_claims({}) as claims:
        assert claims.live == []
    assert os.listdir(tmp_path) == []


def task_variables(launcher, attempt=1, **on_the_node):
    """Run the step's command here, as Slurm would run its third task."""
    words, variables = launcher.step(["n5", "n2"], ["n3"], 2, attempt)
    variables |= {"SLURM_PROCID": "2", "SLURM_JOB_NAME": "env@nvl"} | on_the_node
    said = subprocess.check_output(words[words.index("/bin/sh") :], env=variables, text=True)
    return words, dict(entry.split("=", 1) for entry in said.split("\0")[:-1])


def test_a_task_has_rank_0_first_and_the_scripts_own_text():
    name, odd = "my $(exp) 'one'", {"BASH_FUNC_f%%": "() {  echo $1\n}", "a.b": "c d"}
    script = {"PATH": os.defpath, "SLURM_JOB_NAME": name, "SLURM_NTASKS_PER_NODE": "2"} | odd
    _, task = task_variables(Launcher(StepRequest("srun", [], ["env", "-0"]), script, True))
    assert task.items() >= script.items() and not any("ODD" in name for name in task)
    assert (task["SLURM_STEP_NODELIST"], task["SLURM_JOB_NODELIST"]) == ("n[5,2]", "n[5,2-3]")
    assert (task["SLURM_NODEID"], task["SLURM_JOB_NUM_NODES"]) == ("1", "3")


@pytest.mark.parametrize(
    ("script", "hook", "wanted"),
    [("n1.example", "", "n5"), ("n2", "", "n2"), ("", "n2", "n5"), ("", "head", "head")],
)
def test_the_masters_address_follows_its_rank(script, hook, wanted, monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", lambda _: "192.0.2.1")
    variables = {"PATH": os.defpath} | ({"MASTER_ADDR": script} if script else {})
    launcher = Launcher(StepRequest("srun", [], ["env", "-0"]), variables, True)
    launcher.follow("n1", "n5")
    _, task = task_variables(launcher, **({"MASTER_ADDR": hook} if hook else {}))
    assert task["MASTER_ADDR"] == wanted


def test_only_a_step_that_starts_again_keeps_out_of_its_named_container():
    request = StepRequest("srun", [], ["env", "-0"], container_name="c")
    launcher = Launcher(request, {"PATH": os.defpath}, True)
    has = ["--container-name=c:no_exec" in task_variables(launcher, n)[0] for n in (0, 1)]
    assert has == [False, True]


def test_a_steps_name_cannot_make_the_steps_unreadable():
    line = "StepId={} UserId=1 State=RUNNING NodeList={} Nodes=1 Name={} Network=(null) TRES=\n"
    fakes = "x Network=\n" + line.format("7.5", "n[", "y") + line.format("7.6", "n[1-60000]", "z")
    text = line.format("7.0", "n1", "a b@nvl") + line.format("7.1", "n2", fakes)
    job = Job("7", "RUNNING", "", (), frozenset({"n1", "n2"}))
    wanted = JobStep(0, "a b@nvl", frozenset({"n1"})), JobStep(1, "x", frozenset({"n2"}))
    assert shown_steps(text + line.format("7.batch", "n1", "batch"), job) == wanted
