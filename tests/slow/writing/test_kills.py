import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("seed", range(4))
def test_a_killed_script_ends_with_a_plain_loops_rows(commands, seed):
    process = commands.start(
        sys.executable, ROOT / "tests/chaos_write.py", "--runs=1", "--seed", seed
    )
    assert process.wait(170) == 0, process.output
    assert '"right outputs": 1' in process.output and "kills of" in process.output
