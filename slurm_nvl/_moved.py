"""Where each import path of an earlier release leads today. Nothing in this package uses them.

A key is an old module, or one name in it that is not simply in that module's new home. Keys and
values leave out "slurm_nvl.". Where a signature has changed, the value is in `_adapters`.
"""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = ""  # in place of a new home: the old package held nothing but its modules

MOVED = {
    "core": _PACKAGE,
    "core.actions": "model.actions",
    "core.defrag": "policy.defrag.proposal",
    "core.defrag:Proposal": "policy.defrag.proposal:MoveProposal",
    "core.drains": "policy.drains.planner",
    "core.errors": "model.errors",
    "core.fence": "model.fence",
    "core.floor": "policy.defrag.eligible_nodes",
    "core.floor:Floor": "policy.defrag.eligible_nodes:EligibleNodes",
    "core.guardrails": "policy.drains.guardrails",
    "core.guardrails:Guardrails": "_adapters:Guardrails",
    "core.history": "model.history",
    "core.hostlist": "model.hostlist",
    "core.lending": "policy.spares.lending",
    "core.marks": "model.marks",
    "core.moves": "policy.incidents",
    "core.moves:plan_moves": "_adapters:plan_moves",
    "core.overview": "views.overview",
    "core.packing": "policy.defrag.packing",
    "core.placement": "policy.recovery.placement",
    "core.plan": "policy.plan",
    "core.racks": "model.racks",
    "core.ranks": "policy.ranks",
    "core.recovery": "policy.recovery.incidents",
    "core.recovery:plan_recoveries": "_adapters:plan_recoveries",
    "core.reports": "model.reports",
    "core.restart": "policy.restart",
    "core.restart:QUEUED": "model.snapshot:QUEUED",
    "core.restart:held_on_purpose": "_adapters:held_on_purpose",
    "core.restart:obstacle": "_adapters:obstacle",
    "core.returns": "policy.drains.returns",
    "core.rules": "model.rules",
    "core.segments": "policy.segments",
    "core.segments:MODES": "model.modes:MODES",
    "core.settings": "model.settings",
    "core.snapshot": "model.snapshot",
    "core.spans": "model.spans",
    "core.spares": "policy.spares.planner",
    "core.spares:LEASE": "model.snapshot:SPARES_LEASE",
    "core.why": "views.why",
    "daemon.breaker": "_adapters",
    "daemon.look": "daemon.state",
    "daemon.look:look": "daemon.state:read_state",
    "planning": _PACKAGE,
    "planning.capacity": "simulator.capacity",
    "planning.faults": "simulator.faults",
    "planning.findings": "simulator.findings",
    "planning.jobs": "simulator.jobs",
    "planning.plots": "simulator.plots",
    "planning.policies": "simulator.policies",
    "planning.policies:Policy": "simulator.policies:SimulatedPolicy",
    "planning.read_faults": "simulator.read_faults",
    "planning.read_jobs": "simulator.read_jobs",
    "planning.replay": "simulator.replay",
    "planning.report": "simulator.report",
    "planning.room": "simulator.free_nodes",
    "planning.room:Room": "simulator.free_nodes:FreeNodeIndex",
    "planning.scheduler": "simulator.scheduler",
    "planning.steering": "simulator.controller",
    "planning.steering:Steering": "simulator.controller:SimulatedController",
    "planning.study": "simulator.study",
    "planning.tables": "simulator.tables",
    "planning.tally": "simulator.tally",
    "planning.world": "simulator.world",
    "slurm.client": "slurm.commands",
    "slurm.client:Client": "slurm.commands:CommandBackend",
    "slurm.parse": "slurm.output",
    "slurm.parse:Table": "slurm.output:RecordReader",
    "slurm.parse:jobs": "_adapters:jobs",
    "slurm.parse:nodes": "_adapters:nodes",
    "slurm.parse:rows": "_adapters:rows",
}


def find_spec(path: str) -> ModuleSpec | None:
    """For the import system: how to make an old module, if the path is one."""
    home = MOVED.get(path.removeprefix("slurm_nvl."))
    if home is None:
        return None
    return ModuleSpec(path, _Loader(), is_package=home == _PACKAGE)  # type: ignore[arg-type]


class _Loader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        is_package = spec.submodule_search_locations is not None
        return ModuleType(spec.name) if is_package else _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run."""


class _OldModule(ModuleType):
    """Holds no names itself. Setting one, as a test's patch does, sets it in its new home too."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        return getattr(*self.__locate(name))

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(*self.__locate(name), value)

    def __delattr__(self, name: str) -> None:
        delattr(*self.__locate(name))

    def __dir__(self) -> list[str]:
        prefix = f"{self.__name__.removeprefix('slurm_nvl.')}:"
        elsewhere = [key.removeprefix(prefix) for key in MOVED if key.startswith(prefix)]
        home, _ = self.__locate("")
        return sorted({*dir(home), *elsewhere})

    def __locate(self, name: str) -> tuple[ModuleType, str]:
        old = self.__name__.removeprefix("slurm_nvl.")
        module, _, new_name = MOVED.get(f"{old}:{name}", f"{MOVED[old]}:{name}").partition(":")
        return importlib.import_module(f"slurm_nvl.{module}"), new_name
