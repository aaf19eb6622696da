#!/bin/bash
# Usage: sbatch [--nodes=N --gpus-per-node=G ...] traind.sbatch CONFIG [key=value ...]
#SBATCH --job-name=traind
#SBATCH --time=04:00:00
# One daemon a node. It starts the ranks itself.
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# To the daemons, this many seconds before the time limit. Allow for a step and a checkpoint.
#SBATCH --signal=USR1@120
set -u

readonly PREEMPTED=75

# This shell must outlive the drain, since Slurm ends the job with it.
trap : TERM USR1

# One node's exit must not end the others, which may still be writing their shards.
# Since Slurm 22.05, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit=0 --wait=0 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} traind run "$@"
code=$?

if ((code == PREEMPTED)); then
    # scancel drains the run too, and so does a preemption that Slurm requeues by itself.
    # In both cases the job is no longer RUNNING.
    state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
    if [[ $state == RUNNING ]]; then
        echo "requeueing job $SLURM_JOB_ID"
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "not requeueing job $SLURM_JOB_ID: its state is ${state:-unknown}"
    fi
fi
exit "$code"
