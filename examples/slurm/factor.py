"""Factor a matrix on workers that Slurm starts. After any stop, the same command resumes.

    python factor.py MATRIX.npy FACTOR.zarr WORKERS

Each worker's cores, memory, queue and network interface come from Dask's `jobqueue.slurm` config.
"""

import signal
import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

import outcore as oc


def main(matrix, output, workers):
    # Slurm ends a job with SIGTERM. Leaving by an exception also cancels the workers' jobs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    dashboard = {"dashboard_address": "127.0.0.1:0"}  # Reach it through an SSH tunnel.
    with SLURMCluster(scheduler_options=dashboard) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=int(workers))
        # The job starts with the first worker, and waits this long whenever it has none.
        options = {"patience": "2 hours", "report": f"{output}.json"}
        factor = oc.save(oc.cholesky(oc.open(matrix)), output, **options)
    print(f"saved {factor}")


if __name__ == "__main__":
    main(*sys.argv[1:])
