"""Clusters whose workers run in the jobs of a batch queue. See docs/batch-queues.md."""

import signal

from dask_rig.errors import missing_extra

try:
    _on_sigint = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import htcondor, lsf, pbs, sge, slurm
except ImportError as error:
    raise missing_extra(__name__, "dask-jobqueue", "jobqueue") from error
else:
    # Importing it makes Ctrl-C exit with status 0, as if the program had finished.
    if _on_sigint is not None and signal.getsignal(signal.SIGINT) is not _on_sigint:
        signal.signal(signal.SIGINT, _on_sigint)

from dask_rig.jobqueue.cluster import QueueCluster
from dask_rig.jobqueue.queues.htcondor import HTCondor
from dask_rig.jobqueue.queues.lsf import Lsf
from dask_rig.jobqueue.queues.pbs import Pbs
from dask_rig.jobqueue.queues.sge import Sge
from dask_rig.jobqueue.queues.slurm import Slurm
from dask_rig.options.signatures import shows_options

__all__ = ["HTCondorCluster", "LSFCluster", "PBSCluster", "SGECluster", "SLURMCluster"]


@shows_options(without=("name",))
class SLURMCluster(QueueCluster):
    """dask-jobqueue's arguments, dask-rig's options, and `gpus_per_job` for --gres."""

    job_cls = slurm.SLURMJob
    queue_system = Slurm()


@shows_options(without=("name",))
class PBSCluster(QueueCluster):
    """dask-jobqueue's arguments, dask-rig's options, and `gpus_per_job` for ngpus."""

    job_cls = pbs.PBSJob
    queue_system = Pbs()


@shows_options(without=("name",))
class LSFCluster(QueueCluster):
    """dask-jobqueue's arguments, dask-rig's options, and `gpus_per_job` for -gpu."""

    job_cls = lsf.LSFJob
    queue_system = Lsf()


@shows_options(without=("name",))
class SGECluster(QueueCluster):
    """dask-jobqueue's arguments, dask-rig's options, and `gpus_per_job` for -l gpu."""

    job_cls = sge.SGEJob
    queue_system = Sge()


@shows_options(without=("name",))
class HTCondorCluster(QueueCluster):
    """dask-jobqueue's arguments, dask-rig's options, and `gpus_per_job` for request_gpus."""

    job_cls = htcondor.HTCondorJob
    queue_system = HTCondor()
