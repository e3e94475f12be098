"""The plugins under Lua 5.1, with a stand-in for Slurm. tests/cluster has the real thing."""

import pytest
from lupa.lua51 import LuaRuntime

from slurm_nvl.core.errors import Refused
from slurm_nvl.core.marks import Marks
from slurm_nvl.core.segments import Request, decide
from slurm_nvl.core.settings import Config, Shape, SubmitSettings
from slurm_nvl.submit.plugins import plugin_names, render_plugin

OLD, NEW = (24, 11, 5), (26, 5, 5)
SLURM = """
said, errors = {}, {}
local function into(list) return function(...) list[#list + 1] = string.format(...) end end
slurm = {SUCCESS = 0, ERROR = -1, NO_VAL = 4294967294, NO_VAL16 = 65534,
         log_user = into(said), log_error = into(errors), log_info = into(errors)}
"""


class Controller:
    def __init__(self, config=None, version=NEW, site=None):
        self.lua = LuaRuntime()
        self.lua.execute(SLURM)
        for name in plugin_names(version):
            self.lua.execute(render_plugin(name, config or Config(), version, 64030, site))
        self.globals = self.lua.globals()

    def submit(self, **fields):
        job = self.lua.table_from({"script": "#!/bin/sh", "partition": "gpu"} | fields)
        return self.globals.slurm_job_submit(job, self.lua.table(), 1000), job

    def take(self, name):
        return [self.lua.eval(f"table.remove({name}, 1)") for _ in list(self.globals[name])]


@pytest.mark.parametrize("allow", [True, False])
@pytest.mark.parametrize("shape", [Shape(), Shape(9, 4, 1), Shape(18, 4, 3), Shape(36, 2, 0)])
def test_lua_and_python_apply_one_rule(shape, allow):
    config = Config(shape, submit=SubmitSettings(allow))
    controller = Controller(config)
    for nodes in range(1, 300):
        status, job = controller.submit(min_nodes=nodes, max_nodes=nodes)
        try:
            decision = decide(Request((nodes,)), shape, config.submit)
            expected = 0, decision.segment, list(decision.notices)
        except Refused as refusal:
            expected = -1, None, [str(refusal)]
        said = [line.removeprefix("slurm-nvl: ") for line in controller.take("said")]
        assert (status, job.segment_size, said) == expected, nodes
        assert Marks.parse(job.admin_comment or "").segment == (job.segment_size or 0)
    assert controller.take("errors") == []


def test_every_size_left_in_a_range_is_valid():
    controller = Controller()
    for least in (2, 6, 8, 12, 16, 20, 24, 32):
        _, job = controller.submit(min_nodes=least, max_nodes=100)
        valid = decide(Request(tuple(range(least, 101))), Shape(), SubmitSettings()).sizes
        assert set(range(job.min_nodes, job.max_nodes + 1, job.segment_size)) <= set(valid)


def test_filter_and_controller_agree_where_only_the_filter_can_set_a_segment():
    controller = Controller(version=OLD)
    options = {"type": "sbatch", "nodes": "24", "segment": "unset", "extra": "mine nvl:borrow"}
    options = controller.lua.table_from(options)
    assert controller.globals.slurm_cli_pre_submit(options, 0) == 0
    _, job = controller.submit(min_nodes=24, max_nodes=24, extra=options.extra, admin_comment="hi")
    assert (options.segment, job.segment_size, job.extra) == ("8", None, "mine")
    assert job.admin_comment == "hi nvl:segment=8,borrow"


def test_job_that_bypassed_the_filter_is_logged_and_not_marked():
    controller = Controller(version=OLD)
    _, job = controller.submit(min_nodes=32, max_nodes=32)
    assert job.admin_comment is None
    assert "bypassed" in controller.take("errors")[0]


def test_owner_cannot_forge_marks_or_use_a_fence():
    controller = Controller()
    _, job = controller.submit(min_nodes=2, extra="nvl:home=x,priority=9,full-rack,segment=18")
    assert job.admin_comment == "nvl:segment=2"
    assert controller.submit(reservation="team,nvl-fence-7")[0] == -1


def test_an_error_of_ours_accepts_the_job_unchanged():
    controller = Controller()
    status, job = controller.submit(min_nodes=32, max_nodes="many")
    assert (status, job.segment_size, job.admin_comment) == (0, None, None)
    assert "left a job unchanged" in controller.take("errors")[0]


def test_config_values_stay_data():
    name = 'a"]] os.exit() \\ \n%s é1'
    controller = Controller(Config(partitions={name: Shape(9, 4, 1)}))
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
