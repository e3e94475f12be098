"""What the release printed is still printed."""

from harness.story import Story
from released import recorded, surface


def test_every_json_key_and_metric_is_there(cluster):
    cluster.configure("daemon: {log_format: json}")
    Story(cluster).fail()
    cluster.wait_no_fence()
    now = surface.outputs(cluster)
    gone = {line: set(keys) - set(now[line]) for line, keys in recorded("outputs").items()}
    assert {line: keys for line, keys in gone.items() if keys} == {}
