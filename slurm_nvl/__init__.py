"""Rack-sized segments, spares and in-place recovery for NVL72 racks on unpatched Slurm.

The public API is `__all__`; see docs/reference/api.md. It is imported on first use, because the
wrappers and the hooks import this package at every submission and at the end of every failed job.
"""

TYPE_CHECKING = False  # importing typing for this would be slow
if TYPE_CHECKING:
    from slurm_nvl._api import *  # noqa: F403

__version__ = "0.2.0"
__all__ = [  # noqa: F405
    "Action",
    "Backend",
    "Cause",
    "Config",
    "Daemon",
    "Decision",
    "Incident",
    "Job",
    "Limits",
    "Marks",
    "MemoryBackend",
    "MemoryCluster",
    "Node",
    "NvlError",
    "Phase",
    "Plan",
    "Rack",
    "ReasonCode",
    "Refused",
    "Request",
    "SlurmError",
    "Snapshot",
    "Step",
    "connect",
    "decide",
    "load_config",
    "make_plan",
    "read_inventory",
    "read_state",
    "read_steps",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'slurm_nvl' has no attribute {name!r}")
    import slurm_nvl._api as api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
