"""The one layout of the commands' tables, and what a plan must not show."""

import pytest
from click.testing import CliRunner

from dask_rig import plan
from dask_rig.cli.plan import main
from dask_rig.machine.description import load_machine
from dask_rig.tables import table_lines

ROWS = [["[red]名前", "7", ""], ["  a\x1b\nb", "1024", "note"]]


@pytest.mark.parametrize("width", [None, 80])
def test_cells_are_aligned_and_stay_text(width):
    assert table_lines(["Name", "Size", "Notes"], ROWS, ["Size"], width) == [
        "Name        Size  Notes",
        "[red]名前      7",
        "  a\\x1b\\nb  1024  note",
    ]


def test_a_narrow_terminal_folds_cells_and_loses_nothing():
    lines = table_lines(["Name"], [["abcdefghijklmnopqrst"]], width=8)
    assert max(map(len, lines)) <= 8 and "".join(lines[1:]) == "abcdefghijklmnopqrst"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_plan_shows_no_value_of_env(flags):
    given = ["--machine", "eight-gpus", "--env", "HF_TOKEN=s3cr3t", *flags]
    output = CliRunner().invoke(main, given).output
    assert "gpu7" in output and "s3cr3t" not in output
    planned = plan(load_machine("eight-gpus"), env={"HF_TOKEN": "s3cr3t"})
    assert "s3cr3t" not in planned._repr_html_() + repr(planned)
