"""The folder of a training run (the job's `output_dir`). This is the only package that knows the files in it."""
