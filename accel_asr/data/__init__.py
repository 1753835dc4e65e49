"""From manifests to micro-batches."""
