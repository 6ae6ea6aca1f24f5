"""Where Dask reorders a dataframe's rows.

Its optimiser plans each selection of columns by itself, often with another number of partitions.
So two selections from one shuffle, sort or join may have their rows in different orders.
"""

# mypy: disable-error-code="no-untyped-call"

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dask.tokenize import tokenize

from dask_rig._upstream import patches

# What tasks call in P2P shuffles and joins, in other shuffles, and in broadcast joins.
_REORDERERS = {
    "_shuffle_transfer",
    "assign_index_merge_transfer",
    "_shuffle_group",
    "_concat_wrapper",
}


def share_reorderings(frames: Sequence[Any], persist: Callable[[Any], Any]) -> list[Any]:
    """The same frames, but built on one persisted result of each reordering that several use."""
    from dask._collections import new_collection
    from dask._expr import Expr
    from dask.dataframe.dask_expr._expr import Projection

    roots = [frame.expr for frame in frames]
    users = Counter(name for root in roots for name in {e._name for e in _reorderings(root)})
    parents = [parent for root in roots for parent in root.walk()]
    rebuilt: dict[str, Any] = {}

    def persisted(expr: Any) -> Any:
        own = [p for p in parents if any(e._name == expr._name for e in p.dependencies())]
        frame, is_root = new_collection(expr), any(root._name == expr._name for root in roots)
        if expr.ndim == 2 and not is_root and all(isinstance(p, Projection) for p in own):
            frame = frame[[name for name in expr.columns if any(name in p.columns for p in own)]]
        return persist(_planned(frame)).expr

    def rebuild(expr: Any) -> Any:
        if not isinstance(expr, Expr):
            return expr
        if expr._name not in rebuilt and users[expr._name] > 1:
            rebuilt[expr._name] = persisted(expr)
        elif expr._name not in rebuilt:
            is_same = all(rebuild(e)._name == e._name for e in expr.dependencies())
            rebuilt[expr._name] = expr if is_same else type(expr)(*map(rebuild, expr.operands))
        return rebuilt[expr._name]

    return [_planned(new_collection(rebuild(root))) for root in roots]


def _planned(frame: Any) -> Any:
    """`Client.persist` asks for divisions, and computing a sort's then can deadlock Python 3.11."""
    return frame.optimize(fuse=False) if order_token(frame) else frame


def order_token(collection: Any) -> str | None:
    """Equal for collections whose rows are reordered alike. None if nothing reorders them.

    An array or a bag has the finished plan of the dataframe that it was made from. Dataframes all
    have one token, since `share_reorderings` makes them agree.
    """
    if hasattr(collection, "expr"):
        return "dataframe" if any(True for _ in _reorderings(collection.expr)) else None
    if "dask.dataframe" in sys.modules:
        patches.apply(patches.ROW_ORDER)
    layers = getattr(collection.__dask_graph__(), "layers", {}).values()
    names = {
        str(key[0] if isinstance(key, tuple) else key)
        for layer in layers
        if layer.is_materialized()
        for key, task in layer.items()
        if getattr(_function_of(task), "__name__", None) in _REORDERERS
    }
    return tokenize(sorted(names)) if names else None


def _function_of(task: Any) -> Any:
    return task[0] if type(task) is tuple and task else getattr(task, "func", None)


def _reorderings(root: Any) -> Iterator[Any]:
    from dask.dataframe.dask_expr import _groupby, _merge, _reductions, _shuffle

    kinds = (
        *(_shuffle.ShuffleBase, _shuffle.BaseSetIndexSortValues),
        *(_merge.Merge, _merge.JoinRecursive),
        *(_reductions.ApplyConcatApply, _groupby.GroupByApply),
    )
    found = (expr for expr in root.walk() if isinstance(expr, kinds))
    return (expr for expr in found if not isinstance(expr, _reductions.Reduction))
