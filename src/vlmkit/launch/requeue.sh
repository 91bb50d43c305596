# A batch script sources this, with $exchange, $checkpoints and $retries set, to go back in the queue if it is unfinished.
# It runs outside the container, so it is shell. A TERM waits for srun, which leaves the ranks time to save.
newest() { ls "$checkpoints" 2>/dev/null | grep -x 'step_[0-9]*' | sort -V | tail -n 1; }
requeue_if_unfinished() {
    local status=$?
    [[ $status == 0 ]] && ! grep -qs '"stopped"' "$exchange/result.json" && exit 0
    [[ $status == 0 ]] && status=1
    [[ -e $exchange/stop ]] || grep -qs '"status": 2' "$exchange/failure.json" && exit $status
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]] || exit $status
    if [[ ! -e $exchange/result.json && $(newest) == "$newest_at_start" ]]; then
        echo "$SLURM_RESTART_COUNT" >>"$exchange/fruitless"
        if (($(wc -l <"$exchange/fruitless") > retries)); then
            echo "Not requeueing: it failed with no new checkpoint, and launcher.retries=$retries."
            exit $status
        fi
    else
        rm -f "$exchange/fruitless"
    fi
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
    exit $status
}
newest_at_start=$(newest)
trap : TERM
trap requeue_if_unfinished EXIT
