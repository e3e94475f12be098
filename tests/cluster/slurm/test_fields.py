"""What we ask Slurm's commands to print."""

import pytest

from slurm_nvl.slurm import output


@pytest.mark.both_releases
def test_slurm_knows_every_field_that_is_read(stock):
    """Given one that it does not, it complains, prints nothing for it, and exits with 0."""
    for command, fields in (("squeue", output.JOB_FIELDS), ("sinfo", output.NODE_FIELDS)):
        assert stock.attempt(command, f"--Format={','.join(fields)}").stderr == ""
    assert "Invalid" in stock.attempt("squeue", "--Format=TimeMin").stderr
