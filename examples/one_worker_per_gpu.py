"""Run a job file with one worker per GPU through dask-cuda: python one_worker_per_gpu.py JOB.toml

It is untested on real GPUs. Each worker sees its own card as the first, and the
default back end, `auto`, uses it. Put backend = "cuda" in the job to make a missing GPU an error.
"""

import sys

from dask_cuda import LocalCUDACluster
from distributed import Client

from propagate_pipelines import run_batch

if __name__ == "__main__":
    # Several threads a card, since reading and compressing stay on the CPU.
    with LocalCUDACluster(threads_per_worker=4) as cluster, Client(cluster) as client:
        report = run_batch(sys.argv[1], client)
    print(report)
    sys.exit(0 if report.passed else 1)
