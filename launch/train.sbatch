#!/usr/bin/env bash
# sbatch launch/train.sbatch --config configs/default.yaml --output_dir runs/mine
#
# Two minutes before the time limit, the run saves, and the job goes back into the queue.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

processes=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
launch=(--quiet --num_processes "$processes" --num_machines "$SLURM_JOB_NUM_NODES")
if ((processes > 1)); then
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    launch+=(--multi_gpu --main_process_ip "$first")
    launch+=(--main_process_port $((20000 + SLURM_JOB_ID % 10000)))
fi

# "B:" above sends USR1 to this script alone. srun passes it on to each machine's launcher.
trap 'out_of_time=1; kill -USR1 "$training"' USR1
# On preemption or scancel, Slurm sends TERM to the launchers too. Stay until they have saved.
trap 'true' TERM

# shellcheck disable=SC2016  # SLURM_NODEID is to be read on each machine.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
    "${launch[@]}" train.py "$@" &
training=$!

# A signal ends `wait` early.
until wait "$training"; status=$?; ! kill -0 "$training" 2>/dev/null; do :; done
if [[ $out_of_time ]] && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
