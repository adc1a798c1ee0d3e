#!/usr/bin/env bash
# Trains with the overrides that follow it, for as many of Slurm's time limits as the run takes:
#   sbatch scripts/slurm.sbatch moe=glm45 model=small parallel=ep parallel.ep=8 data.path=corpus.txt
# Submit it from a folder that every node sees, with `moe` on the PATH or in .venv/ there. Options of sbatch before the
# script's name replace those below. The same overrides mean the same run, so submitting them again carries it on.
#SBATCH --job-name=moe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
PATH=$PWD/.venv/bin:$PATH

run=outputs/slurm-$(printf '%s\0' "$@" | sha256sum | cut -c1-12)
branches=false
for override in "$@"; do
  case $override in
    hydra.run.dir=*) run=${override#*=} ;;
    resume=auto) ;;
    resume=*) branches=true ;;
  esac
done

newest_checkpoint() { { compgen -G "$run/checkpoints/step-????????" || true; } | sort | tail -n 1; }
before=$(newest_checkpoint)
# A typed resume= names where the run begins. From its first checkpoint on, it continues itself.
if ! $branches; then
  set -- "$@" resume=auto
elif [[ $before ]]; then
  set -- "$@" resume="$run"
fi

status=0
srun --kill-on-bad-exit moe train hydra.run.dir="$run" "$@" || status=$?

# 143 is the warning of the time limit, 124 a hung rank, and above 128 a killed one. An error would only happen again.
((status >= 124)) || exit "$status"
stalled=$run/.stalled-$SLURM_JOB_ID
if [[ $(newest_checkpoint) != "$before" ]]; then
  rm -f "$stalled"
elif [[ -e $stalled ]]; then
  echo "Two attempts in a row saved no checkpoint, so the job is not requeued. Raise --time, or see the errors above."
  exit "$status"
else
  mkdir -p "$run" && touch "$stalled"
fi
echo "The run ended with status $status. Requeueing job $SLURM_JOB_ID."
scontrol requeue "$SLURM_JOB_ID"
exit "$status"
