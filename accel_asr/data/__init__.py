"""The data pipeline: reads manifests and audio, checks them, and groups the utterances into micro-batches."""
