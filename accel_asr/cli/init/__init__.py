"""The `init` command, which writes a first job for some data or translates a FunASR config."""
