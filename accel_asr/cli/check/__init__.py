"""The `check` command, which finds the problems of a dataset without training on it."""
