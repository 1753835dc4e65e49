"""The checkpoint format, which is the same for every model family and engine: saving, loading, ranking, averaging."""
