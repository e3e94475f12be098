"""Ports that flap or die, on one node and on a whole rack. Their files are synthetic."""

import pytest

from harness.cluster import wait
from harness.kept import on_node

PORTS = "/sys/class/infiniband"
FOUR_PORTS = f"""mount -t tmpfs ports /sys/class 2>/dev/null || mount -t tmpfs ports /sys
for card in 0 1 2 3; do
    port={PORTS}/mlx5_$card/ports/1; mkdir -p $port/counters
    echo '4: ACTIVE' >$port/state; echo InfiniBand >$port/link_layer
    echo 0 >$port/counters/link_downed
done"""
FLAP = f"echo 9 >{PORTS}/mlx5_1/ports/1/counters/link_downed"
DIE = f"echo '1: DOWN' >{PORTS}/mlx5_2/ports/1/state"
INTERVAL = 6


@pytest.fixture
def lab(boot):
    for site in boot(2, site="production"):
        for node in site.lab.spec.nodes:
            on_node(site, node, FOUR_PORTS)
        site.write("/tmp/alerts", "", "666")
        site.configure(
            f"health: {{interval: {INTERVAL}, ib_ports: 4}}\n"
            f"guardrails: {{settle: {INTERVAL + 3}}}\n"
            "alerts: {command: 'tee -a /tmp/alerts', gather: 8, gap: 1}"
        )
        counted = "grep -ls mlx5_1:1 /var/lib/slurm-nvl-node/*/state.json | wc -l"
        counted = f"[ $({counted}) = {len(site.lab.spec.nodes)} ] && echo all; true"
        wait("a first check", lambda s=site, c=counted: s.run("sh", "-c", c, root=True))
        yield site


def at_once(site, rack, change):
    """As a switch would."""
    script = f"""for pid in $(pgrep -f '^tini -- slurmd -D -N {rack}n'); do
        {change.replace(PORTS, f"/proc/$pid/root{PORTS}")}
    done"""
    site.run("sh", "-c", script, root=True)


def test_a_port_that_flaps_makes_a_suspect_and_a_dead_one_has_the_job_recovered(lab):
    job = lab.start("-N4")
    before = lab.job(job).nodes
    flapping, dead = sorted(before)[1:3]
    on_node(lab, flapping, FLAP)
    suspect = "[nvl suspect: port mlx5_1:1 keeps going down]"
    wait("the report", lambda: suspect in lab.admin("show", "node", flapping))
    assert (lab.drained(), lab.job(job).restarts) == (set(), 0)
    on_node(lab, dead, DIE)
    assert before - lab.wait_for_tasks(job, restarts=1).nodes == {dead}
    assert lab.reason(dead) == "nvl: fabric has 3 of 4 ports active"


@pytest.mark.parametrize(
    "change", [pytest.param(FLAP, marks=pytest.mark.thorough), DIE], ids=["flap", "die"]
)
def test_the_same_on_a_whole_rack_raises_one_alert_and_drains_nothing(lab, change):
    job = lab.start("-N4")
    rack = min(lab.job(job).nodes)[:3]
    at_once(lab, rack, change)
    wait("the alert", lambda: rack in lab.read("/tmp/alerts"))
    if change == DIE:
        assert min(lab.wait_for_tasks(job, restarts=1).nodes)[:3] != rack
    lab.wait_for_age(job, 2 * INTERVAL + 10)
    assert len(lab.read("/tmp/alerts").splitlines()) == 1, lab.read("/tmp/alerts")
    assert (lab.drained(), lab.job(job).restarts) == (set(), change == DIE)
