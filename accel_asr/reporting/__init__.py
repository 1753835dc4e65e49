"""What a run tells its user: the terminal, `train.log`, `metrics.jsonl` and trackers."""
