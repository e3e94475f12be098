"""Rack-sized segments, spares and in-place recovery for NVL72 racks on unpatched Slurm."""

from __future__ import annotations

import sys

__version__ = "0.1.0"


class _OldPaths:
    """Last in the import system's list, so it is asked only for modules that are not on disk."""

    @staticmethod
    def find_spec(name: str, *_: object) -> object:
        if not name.startswith("slurm_nvl.") or name == "slurm_nvl._moved":
            return None
        from slurm_nvl import _moved

        return _moved.find_spec(name)


sys.meta_path.append(_OldPaths)  # type: ignore[arg-type]
