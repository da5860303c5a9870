#!/bin/bash
# Encodes a saved plan as a Slurm array, one part for each task. For 500 parts, 100 at a time:
#
#   reelfeed plan clips.parquet --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --save plan
#   sbatch --array=0-499%100 examples/encode_parts.sbatch plan cache 500
#
# To run some parts again, as `reelfeed cache info cache` lists them, change only --array.
# Further arguments go to `reelfeed encode`.
#
#SBATCH --job-name=encode
#SBATCH --ntasks=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append

set -u
plan=$1 cache=$2 num_parts=$3
shift 3

# On SIGTERM, reelfeed stores what it has encoded and ends. Slurm sends USR1 five minutes before the time
# limit. It sends TERM to preempt a task, which it then requeues itself, or to cancel one.
out_of_time=false
trap 'out_of_time=true; kill -TERM $!' USR1
trap 'kill -TERM $!' TERM

# In the background, because bash runs no trap while it waits for a command in the foreground.
reelfeed encode "$plan" --cache "$cache" --part "$SLURM_ARRAY_TASK_ID/$num_parts" "$@" &
while true; do
    wait $!
    status=$?
    kill -0 $! 2>/dev/null || break  # A trap ends the wait early.
done

if $out_of_time && ((status != 0)); then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit $status
