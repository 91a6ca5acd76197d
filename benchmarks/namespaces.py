"""Run a job on workers that share only an object store, and cut one of them off midway.

    sudo python benchmarks/namespaces.py [--workers 3] [--size 2048]

It needs Linux, root, `ip`, `unshare`, and SeaweedFS's `weed` on PATH. The driver, the scheduler
and the S3 server run in one new network namespace and each worker in another, joined by a bridge
that has no way out. Each worker's working and temporary folder is a private mount that also hides
the server's files. Nothing is left afterwards, and the host's own network is not touched.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "scheduling" / "jobs"))

from s3_server import BUCKET, ENVIRONMENT, s3_server

SUBNET = "10.77.0"
HUB = f"{SUBNET}.1"
WORKER_TTL_SECONDS = 15
TIMEOUT = 600


def ip(namespace, command):
    subprocess.run(["ip", "-n", namespace, *command.split()], check=True)


def address_of(worker):
    return f"{SUBNET}.{worker + 2}"


def build_network(stack, name, workers):
    """The namespace `name`, which has the bridge, and `name-0`, `name-1`, ... for the workers."""
    for namespace in (name, *(f"{name}-{worker}" for worker in range(workers))):
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", namespace])
        ip(namespace, "link set lo up")
    ip(name, "link add hub type bridge")
    ip(name, f"address add {HUB}/24 dev hub")
    ip(name, "link set hub up")
    for worker in range(workers):
        own = f"{name}-{worker}"
        ip(name, f"link add cable{worker} type veth peer name eth0 netns {own}")
        ip(name, f"link set cable{worker} master hub up")
        ip(own, f"address add {address_of(worker)}/24 dev eth0")
        ip(own, "link set eth0 up")


def start_worker(stack, name, worker, scheduler, folder):
    hide = 'mount -t tmpfs tmpfs "$0" && cd "$0" && TMPDIR="$0" exec "$@"'
    apart = ["ip", "netns", "exec", f"{name}-{worker}", "unshare", "--mount", "sh", "-c", hide]
    options = (
        f"--host {address_of(worker)} --nthreads 1 --memory-limit 1GiB --no-nanny --no-dashboard "
        "--dashboard-address 127.0.0.1:0"
    )
    command = [*apart, folder, sys.executable, "-m", "dask", "worker", scheduler, *options.split()]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)


def run_job(stack, name, workers, size):
    import dask
    import numpy as np
    import s3fs
    from distributed import Client, LocalCluster

    import outcore as oc

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    options = stack.enter_context(s3_server(Path(folder), HUB))
    dask.config.set({"distributed.scheduler.worker-ttl": f"{WORKER_TTL_SECONDS}s"})
    cluster = LocalCluster(n_workers=0, host=HUB, dashboard_address="127.0.0.1:0", silence_logs=50)
    client = stack.enter_context(Client(stack.enter_context(cluster)))
    for worker in range(workers):
        start_worker(stack, name, worker, cluster.scheduler_address, folder)

    half = np.random.default_rng(0).standard_normal((size, 64))
    matrix, access = half @ half.T / 64 + np.eye(size), {"storage_options": options}
    oc.save(matrix, f"s3://{BUCKET}/a.zarr", client=False, progress=False, **access)
    client.wait_for_workers(workers, timeout=TIMEOUT)
    assert not any(client.run(os.path.exists, f"{folder}/s3.json").values())

    factor, began = oc.cholesky(oc.open(f"s3://{BUCKET}/a.zarr", **access)), time.monotonic()
    out, scratch = f"s3://{BUCKET}/out.zarr", f"s3://{BUCKET}/scratch"
    run = oc.submit(factor @ factor.T, out, scratch=scratch, max_tile=size // 8, **access)

    def first_worker_is_busy():
        return any(keys for at, keys in client.processing().items() if f"/{address_of(0)}:" in at)

    while not run.done() and not (run.progress > 0.4 and first_worker_is_busy()):
        time.sleep(0.05)
    ip(name, "link set cable0 down")
    midway = not run.done()
    print(f"Cut off worker 0 after {time.monotonic() - began:.0f} s, at {run.progress:.0%}")
    result = run.result(TIMEOUT)
    seconds, left = time.monotonic() - began, len(client.nthreads())
    error = np.abs(result.compute(client=False, progress=False) - matrix).max()
    objects = s3fs.S3FileSystem(use_listings_cache=False, **options).find(BUCKET)
    stores = sorted({each.split("/")[1] for each in objects})
    print(f"Finished after {seconds:.0f} s with {left} of {workers} workers")
    print(f"Largest error of L @ L.T against the input: {error:.1e}")
    print(f"In the bucket: {', '.join(stores)}")
    return midway and error < 1e-10 and stores == ["a.zarr", "out.zarr"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.inside:
            return not run_job(stack, options.inside, options.workers, options.size)
        name = f"outcore-{uuid.uuid4().hex[:8]}"
        build_network(stack, name, options.workers)
        again = ["ip", "netns", "exec", name, sys.executable, *sys.argv, "--inside", name]
        return subprocess.run(again, env=os.environ | ENVIRONMENT).returncode


if __name__ == "__main__":
    sys.exit(main())
