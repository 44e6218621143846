#!/usr/bin/env bash
# sbatch launch/train.sbatch --config configs/default.yaml --output_dir runs/mine
#
# Two minutes before the time limit, the run saves, and the job goes back into the queue.
# For more GPUs, raise --nodes, and --ntasks-per-node together with --gpus-per-node.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# For FSDP2: export ACCELERATE_USE_FSDP=true FSDP_VERSION=2
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))

# "B:" above sends USR1 to this script alone. srun passes it on to each process.
trap 'out_of_time=1; kill -USR1 "$training"' USR1
# On preemption or scancel, Slurm sends TERM to the processes too. Stay until they have saved.
trap 'true' TERM

# srun is the launcher here. Accelerate's would die of USR1, and Slurm would then kill the rest.
# Some versions of srun do not inherit the job's --cpus-per-task.
# shellcheck disable=SC2016  # Each process reads these variables for itself.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python train.py "$@"' - "$@" &
training=$!

# A signal ends `wait` early.
until wait "$training"; status=$?; ! kill -0 "$training" 2>/dev/null; do :; done
if [[ $out_of_time ]] && ((status != 0)); then
    # One task of an array has the array's own id, and that would requeue them all.
    task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit "$status"
