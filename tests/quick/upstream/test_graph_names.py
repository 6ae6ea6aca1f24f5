"""The private parts of Dask's graphs that dask_rig._upstream.graphs uses."""

import pytest
from dask._task_spec import fuse_linear_task_spec

from dask_rig._upstream.graphs import Task, TaskRef, UnfusedTask, fused_parts


@pytest.mark.parametrize(("cls", "is_fused"), [(Task, True), (UnfusedTask, False)])
def test_fusion_is_refused_and_a_fused_task_can_be_taken_apart(cls, is_fused):
    graph = {"a": cls("a", abs, -7), "b": Task("b", abs, TaskRef("a"))}
    optimised = fuse_linear_task_spec(graph, ["b"])
    assert ("a" not in optimised) == is_fused
    fused = [fused_parts(task) for task in optimised.values() if isinstance(task, Task)]
    assert [(set(inner), last) for inner, last, _ in filter(None, fused)] == [
        ({"a", "b"}, "b")
    ] * is_fused
