"""An administrator gives a drain of ours a reason of their own."""

from harness.memory import Site
from slurm_nvl.daemon.journal import node_events


def test_the_node_is_back_only_once_it_is_in_service(tmp_path):
    site, node = Site(tmp_path), "r01n01"

    def seen():
        return [step.what for step in site.steps() if step.outcome == "seen"]

    site.report(node)
    site.run_for(20)
    site.slurm.drain_node(node, "RMA 42", "")
    for _ in range(2):  # a new run knows of it too
        site.run_for(20)
    taken = f"node {node} stays out of service, now for someone else's reason: RMA 42"
    assert seen() == [f"node {node} is drained", taken]
    assert all(out for _, _, out in node_events(site.steps()))
    resumed = site.time()
    site.slurm.resume_node(node, "")
    for _ in range(2):
        site.run_for(20)
    assert seen()[2:] == [f"node {node} is back in service"]
    assert [at >= resumed for at, _, out in node_events(site.steps()) if not out] == [True]
