"""The config, and init."""

from pathlib import Path

import pytest

from slurm_nvl.config import load_config
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.site.install import install

EXAMPLES = Path(__file__).parents[2] / "topology"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rack:\n  spare: 2\n", ":2: unknown key 'spare' in rack: did you mean 'spares'"),
        ("rack: {spares: 18}", "leaves none for jobs"),
        ("rack: {nodes: 1.5}", "use a whole number"),
        ("recovery: {give_up_after: nan}", "from 5 to"),
        ("submit: {partition_modes: {gpu: advice}}", "partition_modes.gpu .* mean 'advise'"),
        ("daemon: {state_dir: here}", "absolute path"),
        ("rack:\n\tnodes: 9\n", ":2: this is not valid YAML"),
    ],
)
def test_bad_config(tmp_path, text, message):
    (tmp_path / "nvl.yaml").write_text(text)
    with pytest.raises(FileError, match=message):
        load_config(tmp_path / "nvl.yaml")


def test_partition_shapes_inherit_from_the_rack(tmp_path):
    (tmp_path / "nvl.yaml").write_text("rack: {spares: 1}\npartitions: {a: , b: {nodes: 9}}")
    assert load_config(tmp_path / "nvl.yaml").partitions == {
        "a": Shape(18, 4, 1),
        "b": Shape(9, 4, 1),
    }


def test_documented_config_is_the_default(tmp_path):
    page = (EXAMPLES.parent / "docs" / "configuration.md").read_text()
    (tmp_path / "nvl.yaml").write_text(page.split("```yaml\n")[1].split("```")[0])
    assert load_config(tmp_path / "nvl.yaml") == Config()


def test_init_keeps_the_sites_files_and_can_be_repeated(tmp_path):
    config = tmp_path / "nvl.yaml"
    config.write_text(f"daemon: {{state_dir: {tmp_path}/state}}")
    (tmp_path / "job_submit.lua").write_text("-- the site's")
    (tmp_path / "topology.conf").write_text("# the site's")

    def init(version):
        return install([EXAMPLES / "three-racks.csv"], tmp_path, version, config)

    with pytest.raises(SlurmError, match="or later"):
        init((23, 11, 4))
    assert "JobSubmitPlugins=lua" in init((26, 5, 5)).conf_lines
    assert '["sets_segment"] = true' in (tmp_path / "job_submit.lua").read_text()
    assert init((26, 5, 5)).messages == []
    init((24, 11, 5))
    assert '["sets_segment"] = false' in (tmp_path / "job_submit.lua").read_text()
    assert (tmp_path / "job_submit.site.lua").read_text() == "-- the site's"
    assert "job_submit.site.lua" in (tmp_path / "job_submit.lua").read_text()
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ["# the site's"]
