"""What a site can configure. Field names are the keys of nvl.yaml."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slurm_nvl.model.modes import MODES
from slurm_nvl.model.outcomes import OUTCOMES
from slurm_nvl.model.racks import block_sizes

LOG_FORMATS = ("text", "json")
PROBES = ("gpus", "nvlink", "nvlink-errors", "imex", "dcgm", "ib")
SIGNALS = ("usr1", "usr2", "term", "int", "hup", "urg", "cont")
SIGNAL_TARGETS = ("both", "tasks", "script")


def _number(default: float, least: float, most: float) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class Shape:
    """One NVLink domain."""

    nodes: int = _number(18, 1, 4096)
    gpus_per_node: int = _number(4, 1, 1024)
    spares: int = _number(2, 0, 4095)

    @property
    def slice(self) -> int:
        """The most nodes that an ordinary job takes from one rack."""
        return self.nodes - self.spares


@dataclass(frozen=True)
class SubmitSettings:
    mode: str = field(default="enforce", metadata={"one_of": MODES})
    partition_modes: Mapping[str, str] = field(default_factory=dict, metadata={"one_of": MODES})
    allow_full_rack: bool = True
    declared_segment: str = field(default="largest", metadata={"one_of": ("largest", "smallest")})
    one_rack: str = field(default="run", metadata={"one_of": ("run", "refuse")})
    max_standby: int = _number(2, 0, 4095)


@dataclass(frozen=True)
class SpareSettings:
    hold: str = field(default="needed", metadata={"one_of": ("needed", "all", "none")})


@dataclass(frozen=True)
class LendingSettings:
    enabled: bool = True
    partitions: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    small_jobs: bool = False


@dataclass(frozen=True)
class RecoverySettings:
    max_restarts: int = _number(10, 0, 10_000)
    give_up_after: float = _number(180.0, 5, 86_400)
    fault_grace: float = _number(10.0, 1, 600)
    stuck_after: float = _number(40.0, 1, 86_400)
    fence_lease: float = _number(120.0, 5, 86_400)
    release_steps: bool = True
    checkpoint_wait: float = _number(20.0, 0, 3600)
    quota_hold: float = _number(120.0, 0, 86_400)
    silence: float = _number(25.0, 0, 86_400)


@dataclass(frozen=True)
class StallSettings:
    startup: float = _number(1800.0, 0, 1e6)
    learn_after: float = _number(120.0, 0, 1e7)
    least_quiet: float = _number(90.0, 1, 1e7)
    least_stall: float = _number(3600.0, 1, 1e7)
    restart_partitions: tuple[str, ...] = ()
    restart_qos: tuple[str, ...] = ()
    futile_restarts: int = _number(2, 1, 1000)
    restart_gap: float = _number(60.0, 0, 86_400)
    evict_borrowers: bool = False


@dataclass(frozen=True)
class DefragSettings:
    enabled: bool = False
    partitions: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    signal: str = field(default="usr1", metadata={"one_of": SIGNALS})
    signal_to: str = field(default="both", metadata={"one_of": SIGNAL_TARGETS})
    grace: float = _number(60.0, 0, 3600)
    min_wait: float = _number(60.0, 0, 1e7)
    interval: float = _number(30.0, 0, 86_400)
    checkpoint_interval: float = _number(3600.0, 0, 1e8)
    restart_time: float = _number(300.0, 0, 1e6)
    payoff: int = _number(4, 0, 1000)
    moves_per_job: int = _number(3, 0, 1000)
    moves_per_hour: int = _number(32, 0, 100_000)
    cooldown: float = _number(3600.0, 1, 1e8)


@dataclass(frozen=True)
class DaemonSettings:
    state_dir: str = field(default="/var/lib/slurm-nvl", metadata={"path": True})
    poll_interval: float = _number(0.5, 0.05, 60)
    command_timeout: float = _number(15.0, 1, 600)
    observe_only: bool = False
    log_format: str = field(default="text", metadata={"one_of": LOG_FORMATS})
    backend: str = field(default="commands", metadata={"one_of": ("commands", "pyslurm")})
    idle_interval: float = _number(12.0, 0.05, 120)
    glance_interval: float = _number(4.0, 0.05, 120)
    wake_port: int = _number(6829, 0, 65_535)


@dataclass(frozen=True)
class HealthSettings:
    rules: Mapping[str, str] = field(default_factory=dict, metadata={"one_of": OUTCOMES})
    scripts: Mapping[str, str] = field(default_factory=dict, metadata={"command": True})
    skip: tuple[str, ...] = field(default=(), metadata={"one_of": PROBES})
    ib_ports: int = _number(0, 0, 1024)
    ports: tuple[str, ...] = ()
    probe_timeout: float = _number(20.0, 0.1, 3600)
    interval: float = _number(300.0, 0, 86_400)
    kernel_log: str = field(default="/dev/kmsg", metadata={"path": True})
    state_dir: str = field(default="/var/lib/slurm-nvl-node", metadata={"path": True})
    fault_reasons: tuple[str, ...] = (
        *("NHC:", "Prolog error", "Epilog error", "Prolog/Epilog failure", "Kill task failed"),
        *("batch job complete failure", "SlurmdSpoolDir is full", "gres/gpu count"),
        *("gres/gpu:", "switch_g_job_postfini failed"),
    )


@dataclass(frozen=True)
class GuardrailSettings:
    drains_per_rack: int = _number(4, 0, 4096)
    percent_drained: int = _number(10, 0, 100)
    drains_per_hour: int = _number(30, 0, 1_000_000)
    settle: float = _number(5.0, 0, 3600)
    closed_racks: int = _number(2, 0, 100_000)


@dataclass(frozen=True)
class ReturnSettings:
    enabled: bool = True
    clean_checks: int = _number(3, 1, 1000)
    wait: float = _number(600.0, 0, 1e7)
    backoff: int = _number(4, 1, 1000)
    max_returns: int = _number(3, 0, 50)
    forget_after: float = _number(604_800.0, 0, 1e8)
    probation: float = _number(86_400.0, 0, 1e8)
    repair_command: str = field(default="", metadata={"command": True})


@dataclass(frozen=True)
class NodeTestSettings:
    command: str = field(default="", metadata={"command": True})
    nodes: int = _number(1, 1, 2)
    time_limit: float = _number(900.0, 60, 86_400)
    interval: float = _number(86_400.0, 0, 1e8)
    user: str = "slurm"
    options: tuple[str, ...] = field(default=(), metadata={"whole": True})


@dataclass(frozen=True)
class LemonSettings:
    half_life: float = _number(604_800.0, 60, 1e9)
    threshold: int = _number(1, 1, 1000)
    placement: bool = True


@dataclass(frozen=True)
class AlertSettings:
    command: str = field(default="", metadata={"command": True})
    webhook: str = field(default="", metadata={"url": True})
    timeout: float = _number(10.0, 0.1, 600)
    gather: float = _number(5.0, 0, 60)
    gap: float = _number(60.0, 0, 86_400)


@dataclass(frozen=True)
class MetricsSettings:
    file: str = field(default="", metadata={"path": True})
    port: int = _number(0, 0, 65_535)
    interval: float = _number(15.0, 0, 3600)


@dataclass(frozen=True)
class TopologySettings:
    inventory: tuple[str, ...] = field(default=(), metadata={"path": True})
    names: str = field(default="", metadata={"path": True})
    where: Mapping[str, str] = field(default_factory=dict)
    short_names: bool = False
    block_sizes: tuple[int, ...] = field(default=(), metadata={"read": block_sizes})
    remote_shell: str = "ssh -o BatchMode=yes {node}"
    answer_within: float = _number(30.0, 1, 3600)


@dataclass(frozen=True)
class SiteSettings:
    configless: str = field(default="auto", metadata={"one_of": ("auto", "yes", "no")})


@dataclass(frozen=True)
class Config:
    rack: Shape = Shape()
    partitions: Mapping[str, Shape] = field(default_factory=dict)
    default_partition: str | None = None
    submit: SubmitSettings = field(default_factory=SubmitSettings)
    lending: LendingSettings = LendingSettings()
    recovery: RecoverySettings = RecoverySettings()
    daemon: DaemonSettings = DaemonSettings()
    topology: TopologySettings = field(default_factory=TopologySettings)
    health: HealthSettings = field(default_factory=HealthSettings)
    guardrails: GuardrailSettings = GuardrailSettings()
    returns: ReturnSettings = ReturnSettings()
    alerts: AlertSettings = AlertSettings()
    defrag: DefragSettings = DefragSettings()
    metrics: MetricsSettings = MetricsSettings()
    site: SiteSettings = SiteSettings()
    stalls: StallSettings = StallSettings()
    lemons: LemonSettings = LemonSettings()
    tests: NodeTestSettings = NodeTestSettings()
    spares: SpareSettings = SpareSettings()

    def shape_of(self, partition: str | None) -> Shape | None:
        """The rack shape of a partition (None: the default one), or None if it is not managed."""
        if not self.partitions:
            return self.rack
        return self.partitions.get(partition or self.default_partition or "")

    def manages(self, partitions: Collection[str]) -> bool:
        """Whether any of these is managed. It is asked of every node and job at every pass."""
        return any(map(self.shape_of, partitions)) if self.partitions else bool(partitions)

    def is_small(self, nodes: int, partitions: Iterable[str]) -> bool:
        """Whether a job of so many nodes fits on those that a slice leaves over."""
        return any(0 < nodes <= shape.spares for shape in self.shapes_of(partitions))

    def shapes_of(self, partitions: Iterable[str | None]) -> set[Shape]:
        """The distinct shapes of those partitions that are managed."""
        return {shape for name in partitions if (shape := self.shape_of(name))}
