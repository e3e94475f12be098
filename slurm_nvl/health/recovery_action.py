"""The driver's recovery actions, by the names and numbers that its tools give them."""

from __future__ import annotations

import re

from slurm_nvl.model.rules import (
    DRAIN_AND_RESET,
    DRAIN_P2P,
    NO_ACTION,
    RECOVER_IMEX,
    RESET,
    RecoveryAction,
)

# 1 and 6 reset the GPU and its bus; 2 and 7 reboot the operating system and the machine.
_BY_NUMBER = {0: NO_ACTION, 3: DRAIN_P2P, 4: DRAIN_AND_RESET, 5: RECOVER_IMEX}
_BY_NUMBER |= dict.fromkeys((1, 2, 6, 7), RESET)
_BY_NAME = {
    "none": NO_ACTION,
    "drain p2p": DRAIN_P2P,
    "drain and reset": DRAIN_AND_RESET,
    "recover imex domain": RECOVER_IMEX,
}
_RESET = re.compile("((gpu|bus|node|os|system) )?(reset|reboot)( required)?|pf flr")


def action_named(name: str, number: int | None = None) -> RecoveryAction | None:
    """Return the action by its name, or else its number, as tools and drivers differ in names."""
    words = " ".join(name.lower().replace("_", " ").split())
    if _RESET.fullmatch(words):
        return RESET
    return _BY_NAME.get(words) or (None if number is None else _BY_NUMBER.get(number))
