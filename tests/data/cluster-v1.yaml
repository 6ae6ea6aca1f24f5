version: 1
scheduler: slurm
account: 0123
walltime: 12:00:00
keep_idle: 5m
job-script-prologue:
  - module load café
driver: {queue: long, memory: 16GB}
pools:
  gpu: {queue: gpu, gpus_per_job: 2, cores: 8, memory: 64GB, max_jobs: 4}
  cpu:
    queue: 2024
    cores: 32
    memory: 64GB
