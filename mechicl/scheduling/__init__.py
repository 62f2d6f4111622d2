"""Running many jobs: in worker processes on this machine, or as a Slurm job array."""

from mechicl.scheduling.job import Failures, Job
from mechicl.scheduling.scheduler import Scheduler
from mechicl.scheduling.slurm import Slurm
