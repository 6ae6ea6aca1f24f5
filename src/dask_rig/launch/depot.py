"""The name that `monitor` still tells a handover store by."""

NAME_PREFIX = "parked-"
