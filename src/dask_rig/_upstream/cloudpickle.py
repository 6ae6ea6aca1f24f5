"""cloudpickle's private names. `patches.SCRIPT_DEFINITIONS` checks them."""

import types
from typing import Any

import cloudpickle

module = cloudpickle.cloudpickle


def is_importable(obj: Any) -> bool:
    """Whether another process finds this very function or class by importing its module."""
    found = module._lookup_module_and_qualname(obj)
    return found is not None and not module._is_registered_pickle_by_value(found[0])


def globals_used(function: types.FunctionType) -> dict[str, Any]:
    names = module._extract_code_globals(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def is_tracked(cls: type) -> bool:
    """Whether cloudpickle has an id for the class, as it has for each that it has rebuilt."""
    return cls in module._DYNAMIC_CLASS_TRACKER_BY_CLASS


def tracked_class(tracking_id: str) -> Any:
    return module._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracking_id)


def tracked_classes() -> list[Any]:
    alive = (reference() for reference in module._DYNAMIC_CLASS_TRACKER_BY_ID.valuerefs())
    return [cls for cls in alive if cls is not None]


def rebuilding_steps() -> tuple[Any, Any, Any]:
    """What a pickle calls to make a function, to fill a function, and to fill a class."""
    return module._make_function, module._function_setstate, module._class_setstate


def globals_in(function_state: Any) -> dict[str, Any]:
    used: dict[str, Any] = function_state[1]["__globals__"]
    return used
