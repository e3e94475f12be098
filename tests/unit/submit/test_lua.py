"""The plugins under Lua 5.1, with a stand-in for Slurm. tests/cluster has the real thing."""

import math

import pytest
from hypothesis import given, settings, strategies as st

from lua_controller import NEW, OLD, SBATCH, Controller, controller_for
from slurm_nvl.model.errors import Refused, UsageError
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.modes import MODES
from slurm_nvl.policy.segments import Limits
from slurm_nvl.submit import hints, script
from slurm_nvl.submit.options import CommandLine
from slurm_nvl.submit.policy import Policy
from slurm_nvl.submit.request import Submission

RANGE_NOTICE = "only sizes that suit segments of {} nodes are kept from the range"
WHERE_FLAGS_GO = " (flags go to nvl-sbatch, or on a #NVL line of the script)"


def both_answers(limits, options, hints):
    """Status, node range, segment and message for one script: from Lua, and from Python alone."""
    text = "#!/bin/sh\n" + "".join(f"#SBATCH --{name}={value}\n" for name, value in options.items())
    text += "".join(f"#NVL --nvl-{name}={value}\n" for name, value in hints.items())
    renamed = {
        "ntasks": "num_tasks",
        "ntasks-per-node": "ntasks_per_node",
        "segment": "segment_size",
    }
    renamed |= {"ntasks-per-gpu": "ntasks_per_tres", "nodelist": "req_nodes"}
    counted = {"gpus": "job", "gpus-per-node": "node", "gpus-per-task": "task"}
    fields = {renamed[name]: value for name, value in options.items() if name in renamed}
    fields |= {
        f"tres_per_{to}": f"gres/gpu:{options[n]}" for n, to in counted.items() if n in options
    }
    if "nodes" in options:
        least, _, most = str(options["nodes"]).partition("-")
        fields |= {"min_nodes": int(least), "max_nodes": int(most or least)}

    controller = controller_for(limits)
    status, job = controller.submit(script=text, **fields)
    # How the GPUs are asked for is the plugin's matter alone, and has a test of its own.
    messages = [each for each in controller.take("said") if "GPUs are asked for as" not in each]
    said = "".join(messages).removeprefix("slurm-nvl: ")
    assert controller.take("errors") == []
    chosen = job.segment_size and "segment" not in options
    lua = (
        status,
        (job.min_nodes, job.max_nodes) if chosen else None,
        job.segment_size if not status else None,
        said,
    )
    if not status:
        assert Marks.parse(job.admin_comment or "").segment == (job.segment_size or 0)

    written = script.directives(SBATCH, "job.sh", text.encode())
    try:
        (part,) = Submission(CommandLine(SBATCH, []), {}, written, Policy(limits, {}, None)).parts
    except Refused as refusal:
        ending = WHERE_FLAGS_GO if "add --nvl-" in str(refusal) else ""
        return lua, (-1, None, None, f"{refusal}{ending}"), []
    sizes, segment, _, notice, _ = part.decision
    nodes = None
    if segment and "segment" not in options:
        # A plugin cannot give Slurm a list, so it must stop at the first gap in Python's sizes,
        # and say so if that loses any.
        most = next(size for size in sizes if size + segment not in sizes)
        nodes = sizes[0], most
        narrowed = RANGE_NOTICE.format(segment)
        if most < sizes[-1] and narrowed not in (notice or ""):
            notice = f"{notice}; {narrowed}" if notice else narrowed
    return lua, (0, nodes, segment, notice or ""), sizes


REFUSED = "refused"
NO_SPARE = "no spare to replace a failed node: use -N16"


@pytest.mark.parametrize(
    ("options", "hints", "segment", "said"),
    [
        ("nodes=1", "", None, ""),
        ("nodes=6", "", 6, ""),
        ("nodes=16", "", 16, ""),
        ("nodes=32", "", 16, ""),
        ("nodes=48", "", 16, ""),
        ("nodes=24", "", 8, ""),
        ("nodes=20", "", 4, ""),
        ("nodes=36", "", 12, "for 2 whole racks, add --nvl-full-rack"),
        ("nodes=54", "", 6, "for 3 whole racks, add --nvl-full-rack"),
        ("nodes=72", "", 8, "for 4 whole racks, add --nvl-full-rack"),
        ("nodes=144", "", 16, ""),
        ("nodes=27", "", 9, ""),
        ("nodes=24", "ep=32", 8, ""),
        ("nodes=24", "tp=8", 12, ""),
        ("nodes=32", "tp=2 ep=32", 16, ""),
        ("nodes=32", "tp=2 etp=1 ep=64", 16, ""),
        ("nodes=36", "full-rack=1", 18, ""),
        ("gpus=128", "", 16, ""),
        ("ntasks=128 gpus-per-task=1", "", 16, ""),
        ("nodes=17", "", 17, NO_SPARE),
        ("nodes=18", "", 18, NO_SPARE),
        ("gpus=72", "", 18, NO_SPARE),
        ("nodes=18-36", "", 18, "to have one; only sizes that suit segments of 18"),
        ("nodes=18", "full-rack=1", 18, ""),
        ("nodes=22", "", 2, "consider -N16 or -N24"),
        ("nodes=57", "", 3, "consider -N56 or -N60"),
        ("nodes=22", "tp=8", 2, ""),
        ("nodes=3", "", 3, ""),
        ("nodes=20 segment=16", "", REFUSED, "use -N16 or -N32"),
        ("gpus=40 segment=4", "", REFUSED, "use -N8 or -N12"),
        ("nodes=20-30 segment=16", "", REFUSED, "to divide the node count"),
        ("nodes=18", "tp=8", 6, ""),
        ("nodes=19", "", None, "consider -N16 or -N20"),
        ("nodes=37", "", None, "consider -N36 or -N39"),
        ("nodes=20", "ep=32", REFUSED, "use -N16 or -N24"),
        ("nodes=32", "ep=128", REFUSED, "--nvl-off"),
        ("nodes=32", "ep=128 off=1", None, ""),
        ("nodes=32 segment=8", "", 8, ""),
        ("nodes=36 segment=18", "", 18, "as --nvl-full-rack does"),
        ("nodes=24 segment=12", "ep=32", REFUSED, "multiple of 8"),
    ],
)
def test_the_rules_table_in_lua_and_python_alike(options, hints, segment, said):
    def fields(text):
        pairs = (word.split("=") for word in text.split())
        return {name: int(value) if value.isdigit() else value for name, value in pairs}

    lua, python, _ = both_answers(Limits(), fields(options), fields(hints))
    assert lua == python
    status, _, given_segment, message = lua
    assert (REFUSED if status else given_segment) == segment
    assert said in message if said else message == ""


@pytest.mark.parametrize("limits", [Limits(run_one_rack=False), Limits(allow_full_rack=False)])
def test_a_site_can_refuse_a_job_of_one_whole_rack(limits):
    lua, python, _ = both_answers(limits, {"nodes": 18}, {})
    assert lua == python
    assert (lua[0], "too few spares: use -N16" in lua[3]) == (-1, True)


@pytest.mark.parametrize(
    ("version", "extra"),
    [(NEW, None), (OLD, "nvl:set=17"), (OLD, "nvl:wrapped,told,own=17"), (OLD, None)],
)
def test_a_job_of_one_whole_rack_is_marked_however_it_arrives(version, extra):
    _, job = Controller(version=version).submit(min_nodes=17, max_nodes=17, extra=extra)
    assert job.admin_comment == "nvl:segment=17,full-rack"


@pytest.mark.parametrize(
    ("version", "asked", "by_node", "told"),
    [
        (NEW, {"tres_per_job": "gres/gpu:96"}, None, False),
        (NEW, {"tres_per_job": "gres/gpu:94"}, "gres/gpu:4", True),
        (OLD, {"tres_per_job": "gres/gpu:96"}, "gres/gpu:4", False),
        ((25, 11, 7), {"tres_per_job": "gres/gpu:96"}, "gres/gpu:4", False),
        (OLD, {"tres_per_job": "gres/gpu:94"}, "gres/gpu:4", True),
        (OLD, {"tres_per_task": "gres/gpu=1"}, "gres/gpu:1", False),
    ],
)
def test_gpus_that_slurm_would_not_share_among_segments(version, asked, by_node, told):
    controller = Controller(version=version)
    _, job = controller.submit(min_nodes=24, max_nodes=24, extra="nvl:set=8", **asked)
    said = "".join(controller.take("said"))
    assert (job.tres_per_node, "its 94 GPUs are asked for as 4 on each" in said) == (by_node, told)


@pytest.mark.parametrize("limits", [Limits(), Limits(9, 8), Limits(18, 15), Limits(36, 36, 2)])
def test_lua_and_python_agree_on_every_plain_size(limits):
    for nodes in range(1, 300):
        lua, python, _ = both_answers(limits, {"nodes": nodes}, {})
        assert lua == python, nodes


@pytest.mark.parametrize("hints", [{}, {"ep": 16}, {"ep": 12}, {"full-rack": 1}])
@pytest.mark.parametrize("limits", [Limits(), Limits(9, 8), Limits(18, 15, smallest=True)])
def test_lua_and_python_agree_on_ranges(limits, hints):
    for least in range(1, 50):
        for width in (1, 7, 8, 16, 24, 48):
            nodes = f"{least}-{least + width}"
            lua, python, _ = both_answers(limits, {"nodes": nodes}, hints)
            assert lua == python, nodes


@pytest.mark.parametrize(
    ("asked", "hints", "kept", "segment", "told"),
    [
        ("16-64", {}, (16, 64), 16, False),
        ("16-70", {}, (16, 64), 16, True),
        ("24-40", {}, (24, 24), 8, True),  # 40 would suit, but 32 needs segments of 16
        ("24-48", {"ep": 16}, (24, 48), 12, False),
    ],
)
def test_what_the_controller_keeps_of_a_range(asked, hints, kept, segment, told):
    lua, _, _ = both_answers(Limits(), {"nodes": asked}, hints)
    assert lua == (0, kept, segment, RANGE_NOTICE.format(segment) if told else "")


def some(**choices):
    optional = {name.replace("_", "-"): values for name, values in choices.items()}
    return st.fixed_dictionaries({}, optional=optional)


POWERS = st.sampled_from([1, 2, 4, 8, 3])
NODES = st.sampled_from([1, 2, 6, 8, 16, 17, 18, 19, 20, 22, 24, 32, 36, 48, 53, 72, 96])
RANGES = st.builds("{}-{}".format, st.sampled_from([1, 2, 8, 16, 24]), st.sampled_from([24, 64]))
SITES = st.builds(
    lambda shape, *rest: Limits(*shape, *rest),
    st.sampled_from([(18, 16, 4), (18, 16, 4), (9, 8, 4), (18, 15, 8)]),
    st.sampled_from([*MODES, *["enforce"] * 6]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
OPTIONS = (
    st.fixed_dictionaries({"nodes": NODES | RANGES})
    | st.fixed_dictionaries({"nodes": NODES, "segment": st.integers(1, 20)})
    | some(
        nodes=NODES | RANGES,
        ntasks=st.sampled_from([1, 24, 96, 128]),
        ntasks_per_node=POWERS,
        ntasks_per_gpu=POWERS,
        gpus=st.sampled_from([8, 70, 96, 128]),
        gpus_per_node=st.sampled_from([1, 2, 4]),
        gpus_per_task=POWERS,
        nodelist=st.sampled_from(["n1", "a[1-16],b[01-04,09-12]"]),
    )
)
GROUPS = some(tp=POWERS, cp=POWERS, ep=st.sampled_from([2, 8, 9, 32, 72]), etp=POWERS)
SWITCHES = st.sampled_from([{}, {}, {}, {"full-rack": 1}, {"off": 1}])


@settings(max_examples=2000)
@given(SITES, OPTIONS, GROUPS, SWITCHES)
def test_lua_and_python_agree_and_never_cut_a_declared_group(limits, options, groups, switches):
    lua, python, sizes = both_answers(limits, options, groups | switches)
    assert lua == python
    status, _, segment, _ = python
    if status or not groups or "off" in switches or limits.mode != "enforce" or sizes == (1,):
        return
    # With no segment, a rack may end after any node.
    gpus = (segment or 1) * options.get("gpus-per-node", limits.gpus_per_node)
    tp = groups.get("tp", 1)
    assert gpus % (tp * groups.get("cp", 1)) == 0
    assert gpus % (groups.get("etp", tp) * groups.get("ep", 1)) == 0
    assert (segment or 1) <= limits.rack
    assert "segment" in options or math.gcd(*sizes) % (segment or 1) == 0


def test_environment_beats_script_and_the_wrappers_word_is_final():
    controller = Controller()
    job = {"min_nodes": 24, "max_nodes": 24, "script": "#!/bin/sh\r\n#NVL --nvl-tp '8' # x\r\n"}
    assert controller.submit(**job)[1].segment_size == 12
    assert controller.submit(**job, environment={"NVL_TP": "32"})[1].segment_size == 8
    assert controller.submit(**job, extra="nvl:wrapped")[1].segment_size == 8


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"script": "#!/bin/sh\n\n#NVL --nvl-pe=2"}, "line 3 of the script: '--nvl-pe' is not"),
        ({"script": "#!/bin/sh\n#NVL --nvl-ep=%s\x1b"}, "--nvl-ep is '%s?': give a number"),
        ({"script": "#!/bin/sh\nls\n#NVL --nvl-off"}, "below the first command"),
        ({"script": "#!/bin/sh\n#SBATCH hetjob\n#NVL --nvl-off"}, "a later component"),
        ({"environment": {"NVL_BORROW": "maybe"}}, "NVL_BORROW is 'maybe'"),
    ],
)
def test_bad_hint_is_refused(fields, message):
    controller = Controller()
    assert controller.submit(**fields)[0] == -1
    assert message in controller.take("said")[0]


@pytest.mark.parametrize(
    ("comment", "accepted", "refused"),
    [
        ("nvl:segment=16", [16, 48, 1], [8, 24]),
        ("site nvl:segment=8,restarts=1 (nvl: x)", [8, 40], [32, 20]),
        ("nvl:segment=8,group=32", [32], [20]),
        (None, [2, 16], [17, 32]),
        ("nvl:off", [17, 32], []),
    ],
)
def test_new_size_must_suit_the_segment(comment, accepted, refused):
    controller = Controller()
    statuses = [controller.resize(comment, nodes) for nodes in accepted + refused]
    assert statuses == [0] * len(accepted) + [-1] * len(refused)
    assert controller.take("errors") == []


def test_filter_and_controller_agree_where_only_the_filter_can_set_a_segment():
    controller = Controller(version=OLD)
    options = {"type": "sbatch", "nodes": "24", "segment": "unset", "extra": "mine nvl:borrow"}
    options = controller.lua.table_from(options | {"wrap": "true"})
    assert controller.globals.slurm_cli_pre_submit(options, 0) == 0
    _, job = controller.submit(min_nodes=24, max_nodes=24, extra=options.extra, admin_comment="hi")
    assert (options.segment, job.segment_size, job.extra) == ("8", None, "mine")
    assert job.admin_comment == "hi nvl:segment=8,borrow"


def test_job_that_bypassed_the_filter_is_reported():
    controller = Controller(version=OLD)
    _, job = controller.submit(min_nodes=32, max_nodes=32)
    assert job.admin_comment is None
    assert "unsegmented" in controller.take("errors")[0]
    assert "add --segment=16" in controller.take("said")[0]
    assert controller.submit(min_nodes=32, max_nodes=32, environment={"NVL_EP": "8"})[0] == -1


def test_owner_cannot_forge_marks_or_use_a_fence():
    controller = Controller()
    _, job = controller.submit(min_nodes=2, extra="nvl:home=x,priority=9,segment=18,tp=0")
    assert job.admin_comment == "nvl:segment=2"
    assert controller.submit(reservation="team,nvl-fence-7")[0] == -1


def test_an_error_of_ours_accepts_the_job_unchanged():
    controller = Controller()
    status, job = controller.submit(min_nodes=32, max_nodes="many")
    assert (status, job.segment_size, job.admin_comment) == (0, None, None)
    assert "left a job unchanged" in controller.take("errors")[0]


def test_config_values_stay_data():
    name = 'a"]] os.exit() \\ \n%s é1'
    controller = Controller(Policy(Limits(mode="off"), {name: Limits(9, 8)}, None))
    assert controller.submit(min_nodes=32, partition=name)[1].segment_size == 8
    assert controller.submit(min_nodes=32, partition="cpu")[1].segment_size is None


def test_sites_plugin_runs_first_and_can_refuse(tmp_path):
    site = tmp_path / "job_submit.site.lua"
    site.write_text(
        "function slurm_job_submit(job) if job.name then return 7 end job.min_nodes = 24 end\n"
        "function slurm_job_modify() return 0 end"
    )
    controller = Controller(site=site)
    assert controller.submit()[1].segment_size == 8
    assert controller.submit(name="banned")[0] == 7


@pytest.mark.parametrize(
    ("text", "marks"),
    [
        ("USR2", Marks(signal=12)),
        ("B:SIGusr1", Marks(signal=10, to_script=True)),
        ("none", Marks()),
        ("KILL", None),
        ("B:", None),
    ],
)
def test_a_named_signal_overrides_the_jobs_own_in_lua_and_python_alike(text, marks):
    script_text = f"#!/bin/sh\n#NVL --nvl-signal {text}\n"
    status, job = Controller().submit(script=script_text, extra="nvl:warns=15")
    if marks is None:
        assert status == -1
        with pytest.raises(UsageError, match="give a signal such as USR2"):
            hints.read_flag("--nvl-signal", iter([text]))
        return
    assert Marks.parse(job.admin_comment or "") == marks
    handover = "nvl:wrapped,signal={signal},warns=15".format(
        **hints.read_flag("--nvl-signal", iter([text]))
    )
    assert Controller().submit(extra=handover)[1].admin_comment == job.admin_comment
