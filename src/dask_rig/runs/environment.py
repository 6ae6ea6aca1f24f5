"""What a process's variables say of the job and the run that it is in."""

import os

#: Set in every job of a submitted run, to how the tags of its jobs begin.
JOB_TAG_VARIABLE = "_DASK_RIG_JOB_TAG"
_JOB_VARIABLES = {"slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID", "lsf": "LSB_JOBID", "sge": "JOB_ID"}


def this_job() -> tuple[str | None, str | None]:
    """The kind of queue and the id of the job that this process is in."""
    for scheduler, variable in _JOB_VARIABLES.items():
        if variable in os.environ and (scheduler != "sge" or "SGE_ROOT" in os.environ):
            return scheduler, os.environ[variable].partition(".")[0]
    return None, None
