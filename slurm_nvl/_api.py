"""Where each name of the public API is defined."""

from slurm_nvl.config import load_config as load_config
from slurm_nvl.daemon.journal import Step as Step, read_steps as read_steps
from slurm_nvl.daemon.loop import Daemon as Daemon
from slurm_nvl.daemon.state import read_state as read_state
from slurm_nvl.inventory import read_inventory as read_inventory
from slurm_nvl.model.actions import Action as Action, Plan as Plan
from slurm_nvl.model.causes import Cause as Cause
from slurm_nvl.model.errors import (
    NvlError as NvlError,
    Refused as Refused,
    SlurmError as SlurmError,
)
from slurm_nvl.model.incident import Incident as Incident, Phase as Phase
from slurm_nvl.model.marks import Marks as Marks
from slurm_nvl.model.racks import Rack as Rack
from slurm_nvl.model.reasons import ReasonCode as ReasonCode
from slurm_nvl.model.settings import Config as Config
from slurm_nvl.model.snapshot import Job as Job, Node as Node, Snapshot as Snapshot
from slurm_nvl.policy.plan import make_plan as make_plan
from slurm_nvl.policy.segments import (
    Decision as Decision,
    Limits as Limits,
    Request as Request,
    decide as decide,
)
from slurm_nvl.slurm.backend import Backend as Backend
from slurm_nvl.slurm.commands import connect as connect
from slurm_nvl.slurm.memory import MemoryBackend as MemoryBackend, MemoryCluster as MemoryCluster
