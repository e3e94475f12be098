"""--nvl-standby in the plugin and in the wrapper, and nvl-srun's command line."""

import contextlib

import pytest
from hypothesis import given, settings, strategies as st

from lua_controller import NEW, OLD, SBATCH, Controller, controller_for
from slurm_nvl.model.errors import Refused, UsageError
from slurm_nvl.model.marks import Marks
from slurm_nvl.policy.segments import Limits
from slurm_nvl.submit import tools
from slurm_nvl.submit.explain import explanation
from slurm_nvl.submit.options import CommandLine
from slurm_nvl.submit.policy import Policy
from slurm_nvl.submit.request import Submission
from slurm_nvl.submit.supervised import step_request

ONE = "#!/bin/sh\n#NVL --nvl-standby=1\n"


def wrapped(words, limits=None):
    policy = Policy(limits or Limits(), {}, None)
    return Submission(CommandLine(SBATCH, words.split()), {}, [], policy)


def test_the_explanation_has_the_working_nodes_and_those_that_are_held():
    said = explanation("sbatch", wrapped("-N32 --nvl-standby=1"), "json")
    assert '"nodes": 32, "segment": 16' in said and '"allocated_nodes": 34' in said


def test_a_standby_gets_the_tasks_and_gpus_of_a_working_node():
    controller = Controller()
    sizes = {"min_nodes": 32, "max_nodes": 32, "num_tasks": 64, "tres_per_job": "gres/gpu:128"}
    _, job = controller.submit(script=ONE, **sizes)
    assert (job.min_nodes, job.max_nodes, job.segment_size, job.num_tasks) == (34, 34, 17, 68)
    assert (job.tres_per_job, job.tres_per_node) == ("", "gres/gpu:4")
    assert Marks.parse(job.admin_comment) == Marks(17, standby=1, tasks=2, runner=True)
    assert controller.resize(job.admin_comment, 17) == -1


def test_a_slurm_that_needs_the_filter_gives_none_without_it():
    controller = Controller(version=OLD)
    status, _ = controller.submit(script=ONE, min_nodes=4, max_nodes=4, extra="nvl:set=4")
    assert (status, "nvl-sbatch" in controller.take("said")[0]) == (-1, True)


@pytest.mark.parametrize(
    ("version", "options", "no_kill"),
    [
        (NEW, {}, "set"),
        (NEW, {"type": "salloc", "array": "invalid-context"}, "set"),
        (NEW, {"array": "1-4"}, None),
        ((26, 5, 3), {}, None),
        (OLD, {}, None),
        (OLD, {"no-kill": "set"}, "set"),
    ],
)
def test_the_filter_adds_no_kill_only_where_a_resize_does_no_harm(version, options, no_kill):
    controller = Controller(version=version)
    usual = {"type": "sbatch", "nodes": "4", "wrap": "true", "extra": "nvl:wrapped,standby=1"}
    options = controller.lua.table_from(usual | options)
    assert controller.globals.slurm_cli_pre_submit(options, 0) == 0
    assert (options["no-kill"], controller.take("errors")) == (no_kill, [])


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    nodes=st.sampled_from([1, 2, 4, 16, 17, 18, 19, 24, 32, 36, 48]),
    standby=st.integers(1, 3),
    tasks=st.sampled_from([0, 0, 48, 96, 128]),
    hint=st.sampled_from(["", "", "", "off", "borrow", "movable", "full-rack"]),
    mode=st.sampled_from(["enforce", "enforce", "enforce", "advise", "off"]),
    most=st.sampled_from([0, 1, 2, 2, 3]),
)
def test_the_plugin_and_the_wrapper_agree(nodes, standby, tasks, hint, mode, most):
    limits = Limits(mode=mode, max_standby=most)
    flags = f"--nvl-standby={standby} " + f"--nvl-{hint}" * bool(hint)
    controller = controller_for(limits)
    sizes = {"min_nodes": nodes, "max_nodes": nodes} | ({"num_tasks": tasks} if tasks else {})
    status, job = controller.submit(script=f"#!/bin/sh\n#NVL {flags}\n", **sizes)
    said = controller.take("said")[-1]
    assert controller.take("errors") == []
    try:
        (part,) = wrapped(f"-N{nodes} {flags}" + f" -n{tasks}" * bool(tasks), limits).parts
    except Refused as refusal:
        assert (status, str(refusal) in said) == (-1, True), said
    else:
        assert (status, job.min_nodes) == (0, part.standbys.allocated or nodes)
        assert said == f"slurm-nvl: {part.standbys.notice}"


HELP = """Options provided by plugins:
      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH
                              [pyxis] the image, as with --no-such-thing
      --no-container-mount-home
      --auks=[yes|no|done]    an optional value
"""


def step(words, **variables):
    line = CommandLine(tools.tool("srun"), words.split(), lambda: HELP)
    return step_request(line, "srun", variables)


@pytest.mark.parametrize(
    ("words", "shape", "options"),
    [
        ("true", (8, 4), ""),
        ("-lN2 true", (2, 4), "-l"),
        ("-n1 -J name -o out true", (1, 1), "-o out"),
        ("-vvn 16 --mpi=pmix true", (8, 2), "-vv --mpi=pmix"),
        ("--ntasks-per-node 2 -n 8 -m block -- true", (4, 2), ""),
        ("-N2 -r2 -w n[1-3] -x n2 true", (2, 4), ""),
        ("--no-container-mount-home true", (8, 4), "--no-container-mount-home"),
        ("--container-image sh true", (8, 4), "--container-image sh"),
        ("--unlisted sh -- true", (8, 4), "--unlisted sh"),
    ],
)
def test_a_steps_counts_are_taken_out_of_its_options(words, shape, options):
    asked = step(words)
    assert (asked.shape(8, 4), asked.options, asked.command) == (shape, options.split(), ["true"])


@pytest.mark.parametrize(
    "words",
    [
        *("-N9 x", "-n12 x", "-N1-2 x", "-w n[ x", "-r one x", "x : y", "-l", "-k x"),
        *("-m cyclic x", "-m block:block x", "--no-such-thing x y", "--auks yes x"),
    ],
)
def test_a_step_that_cannot_keep_its_ranks_is_refused(words):
    with pytest.raises(UsageError):
        step(words).shape(8, 4)


def test_so_is_one_in_a_job_whose_own_distribution_it_cannot_keep():
    with pytest.raises(UsageError, match="--distribution=block,"):
        step("true", SLURM_DISTRIBUTION="block:block")
    assert step("-m block true", SLURM_DISTRIBUTION="block:block").command == ["true"]


def test_the_runners_line_goes_before_the_script_once_and_only_with_standbys():
    controller, sizes = Controller(), {"min_nodes": 4, "max_nodes": 4}
    stored = controller.submit(script=ONE, **sizes)[1].script
    first, rest = stored.split("\n", 1)
    assert (rest, "-m slurm_nvl.job.runner " in first) == (ONE, True)
    assert controller.submit(script=stored, **sizes)[1].script == stored
    without = controller.submit(script=stored, environment={"NVL_STANDBY": "0"}, **sizes)[1]
    assert without.script == ONE


@pytest.mark.parametrize(
    "inside",
    [{"container": "/b"}, {"environment": {"_SLURM_SPANK_OPTION_pyxis_container_image": "x"}}],
)
def test_a_script_that_starts_in_a_container_gets_no_runner(inside):
    _, job = Controller().submit(script=ONE, min_nodes=4, max_nodes=4, **inside)
    assert (job.script, Marks.parse(job.admin_comment)) == (ONE, Marks(5, standby=1))


@pytest.mark.parametrize(
    ("nodes", "segment", "refused"), [(16, 8, True), (8, 8, False), (32, 16, False)]
)
def test_segments_that_could_share_a_rack_may_not_have_a_channel_each(nodes, segment, refused):
    controller, network = Controller(), "unique-channel-per-segment"
    sizes = {"min_nodes": nodes, "max_nodes": nodes, "segment_size": segment}
    status, _ = controller.submit(script=ONE, network=network, **sizes)
    with pytest.raises(Refused, match=network) if refused else contextlib.nullcontext():
        wrapped(f"-N{nodes} --segment={segment} --nvl-standby=1 --network={network}")
    assert (status == -1, network in controller.take("said")[-1]) == (refused, refused)
