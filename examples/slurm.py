"""Run a job file on SLURM through dask-jobqueue: python slurm.py JOB.toml

It is untested on a real SLURM cluster. Adapt the queue and the resources. The nodes
need this Python environment and the job's folder at the same paths.
"""

import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

from propagate_pipelines import run_batch

if __name__ == "__main__":
    with SLURMCluster(cores=16, processes=16, memory="16 GB", walltime="01:00:00") as cluster:
        cluster.adapt(minimum_jobs=0, maximum_jobs=4)
        with Client(cluster) as client:
            report = run_batch(sys.argv[1], client, report="report.json")
    print(report)
    sys.exit(0 if report.passed else 1)
