"""Finding the checkpoint from which Hugging Face's Trainer can go on."""

import contextlib
import json
import os
from pathlib import Path

#: The Trainer's checkpoints keep what is under this name among their callbacks' states.
STAMP = "GangCallback"


def latest_checkpoint(folder: str | os.PathLike[str], stamp: object = None) -> str | None:
    """The latest one that was written to its end, if any, and that has `stamp`, if one is given.

    A pre-emption can cut a save short, and `get_last_checkpoint` would choose what that left.
    """
    steps = {}
    # This file is the last to be written.
    for path in Path(folder).glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(OSError, ValueError):
            state = json.loads(path.read_bytes())
            if stamp is None or state.get("stateful_callbacks", {}).get(STAMP) == stamp:
                steps[str(path.parent)] = state["global_step"]
    return max(steps, key=steps.__getitem__, default=None)
