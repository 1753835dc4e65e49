"""The `demo` command, which trains a tiny model on synthetic speech."""
