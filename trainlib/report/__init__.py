"""What a run shows and logs: the console, metrics.jsonl, TensorBoard and other trackers."""
