"""The site's settings as the entry points need them: the wrappers and the two Lua plugins.

Reading YAML takes several times as long as starting Python, so `init` stores the result beside the
config. The stored copy is used only while the config's bytes are the ones that it was made from.
"""

import marshal
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from slurm_nvl.files.places import CONFIG_VARIABLE, found_config
from slurm_nvl.model.modes import MODES
from slurm_nvl.policy.segments import Limits

if TYPE_CHECKING:
    from slurm_nvl.model.settings import Config

STORED_SUFFIX = ".compiled"

_FORMAT = 1


class Policy(NamedTuple):
    others: Limits  # for partitions that are not listed
    partitions: dict[str, Limits]
    default_partition: str | None

    def limits(self, listed: str | None) -> Limits | None:
        """Return the strictest limits among a job's partitions, given as a comma-separated list.

        None if the job names no partition, the default one is not known, and partitions differ.
        """
        names = (listed or self.default_partition or "").split(",")
        if names == [""] and self.partitions:
            return None
        found = [self.partitions.get(name, self.others) for name in names]
        return min(found, key=lambda limits: (MODES.index(limits.mode), *limits[1:3]))


def policy_of(config: "Config", default_partition: str | None = None) -> Policy:
    submit = config.submit

    def limits(name: str) -> Limits:
        shape = config.partitions.get(name, config.rack)
        managed = name in config.partitions or not config.partitions
        return Limits(
            shape.nodes,
            shape.slice,
            shape.gpus_per_node,
            submit.partition_modes.get(name, submit.mode) if managed else "off",
            submit.allow_full_rack,
            submit.declared_segment == "smallest",
            submit.one_rack == "run",
            submit.max_standby,
        )

    named = {name: limits(name) for name in [*config.partitions, *submit.partition_modes]}
    return Policy(limits(""), named, config.default_partition or default_partition)


def stored_form(policy: Policy, source: bytes) -> bytes:
    partitions = {name: tuple(limits) for name, limits in policy.partitions.items()}
    plain: Any = (_FORMAT, source, tuple(policy.others), partitions, policy.default_partition)
    return marshal.dumps(plain, 2)  # this version reads the same under every Python


def load_policy() -> Policy:
    path = os.environ.get(CONFIG_VARIABLE) or found_config()
    if path is None:
        return Policy(Limits(), {}, None)
    try:
        with open(path + STORED_SUFFIX, "rb") as stored, open(path, "rb") as config:
            form, source, others, partitions, default = marshal.loads(stored.read())
            if (form, source) == (_FORMAT, config.read()):
                return Policy(
                    Limits(*others), {n: Limits(*v) for n, v in partitions.items()}, default
                )
    except (OSError, EOFError, ValueError, TypeError):
        pass
    from slurm_nvl.config import load_config

    return policy_of(load_config())
