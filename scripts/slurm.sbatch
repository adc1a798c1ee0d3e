#!/usr/bin/env bash
# From the project's root, after scripts/install:
#   sbatch scripts/slurm.sbatch moe=glm45 model=small parallel=ep parallel.ep=8 data.path=corpus.txt
# A job that is preempted or requeued saves, and continues from there.
#SBATCH --job-name=moe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

run=outputs/slurm-$SLURM_JOB_ID # on a disk that every node sees
resume=null
compgen -G "$run/checkpoints/step-????????" >/dev/null && resume=$run

srun --kill-on-bad-exit .venv/bin/python train.py \
  trainer.num_nodes="$SLURM_JOB_NUM_NODES" trainer.devices="$SLURM_NTASKS_PER_NODE" \
  hydra.run.dir="$run" resume="$resume" "$@"
