"""Telling which of the script's globals were assigned to after a submission."""

import sys
import types

from dask_rig.script.client import _Assignments


def test_a_function_that_is_defined_twice_more_counts_as_changed(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec("MISSING = float('nan')\ndef kept(): pass\ndef scale(): return 1", vars(main))
    assignments = _Assignments()
    submission = assignments.next_submission()
    exec("def scale(): return 2\ndef scale(): return 3", vars(main))
    assert assignments.since(submission) == {"scale"}
