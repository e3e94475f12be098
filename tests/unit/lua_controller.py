"""The plugins under Lua 5.1, with a stand-in for Slurm."""

import functools

from lupa.lua51 import LuaRuntime

from slurm_nvl.policy.segments import Limits
from slurm_nvl.submit import tools
from slurm_nvl.submit.plugins import PLUGINS, render_plugin
from slurm_nvl.submit.policy import Policy

OLD, NEW = (24, 11, 5), (26, 5, 5)
SLURM = """
said, errors = {}, {}
local function into(list) return function(...) list[#list + 1] = string.format(...) end end
slurm = {SUCCESS = 0, ERROR = -1, NO_VAL = 4294967294, NO_VAL16 = 65534,
         log_user = into(said), log_error = into(errors), log_info = into(errors)}
"""
SBATCH = tools.tool("sbatch")


class Controller:
    def __init__(self, policy=None, version=NEW, site=None):
        self.lua = LuaRuntime()
        self.lua.execute(SLURM)
        for name in reversed(PLUGINS.values()):  # a site's file must not have the last word
            text = render_plugin(name, policy or Policy(Limits(), {}, None), version, 64030, site)
            self.lua.execute(text)
        self.globals = self.lua.globals()

    def submit(self, **fields):
        defaults = {"script": "#!/bin/sh", "partition": "gpu", "environment": {}}
        job = self.lua.table_from(defaults | fields, recursive=True)
        return self.globals.slurm_job_submit(job, self.lua.table(), 1000), job

    def resize(self, comment, nodes):
        job = self.lua.table_from({"admin_comment": comment, "partition": "gpu"})
        change = self.lua.table_from({"min_nodes": nodes, "max_nodes": nodes})
        return self.globals.slurm_job_modify(change, job, None, 1000)

    def take(self, name):
        return [self.lua.eval(f"table.remove({name}, 1)") for _ in list(self.globals[name])]


@functools.cache
def controller_for(limits):
    return Controller(Policy(limits, {}, None))
