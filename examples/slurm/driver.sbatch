#!/bin/bash
# Runs a driver, and queues it again whenever it nears its time limit:
#     sbatch driver.sbatch python factor.py matrix.npy factor.zarr 16
#SBATCH --job-name=outcore
#SBATCH --time=01:00:00
#SBATCH --cpus-per-task=1
#SBATCH --mem=2G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

"$@" &
driver=$!
trap 'kill -TERM "$driver"; wait "$driver"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$driver"
