"""Reading nvl.yaml."""

import pytest

from pages import ROOT
from slurm_nvl.config import load_config
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.settings import Config, Shape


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
    page = (ROOT / "docs/reference/configuration.md").read_text()
    (tmp_path / "nvl.yaml").write_text(page.split("```yaml\n")[1].split("```")[0])
    assert load_config(tmp_path / "nvl.yaml") == Config()
