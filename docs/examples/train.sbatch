#!/bin/bash
# Trains on two nodes of four GPUs, in as many four-hour jobs as the run needs:
#   sbatch docs/examples/train.sbatch --config=upsampling_rfa_fbs32 --data=imagenet
#
#SBATCH --job-name=dct-flax
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
# One task a node. For one a GPU, make this 4 and divide the CPUs among them.
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# The limit leaves ten minutes to save, far more than it takes.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" dct-flax train --time_limit=3:50:00 "$@"
code=$?

if [ "$code" -eq 75 ]; then # Saved, but not finished.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
