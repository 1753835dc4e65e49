"""Trains a job.

Read `loop.py` first: it shows what a step is, and when a run logs, validates, saves and stops.

A run is everything that is trained into one output folder. A session is one process lifetime of a run, from
`train` or `resume` until the run finishes or is stopped. A session goes through these modules in order:

1. `start.py` is the entry point. `resume/start_plan.py` decides which job is trained, and from which checkpoint.
2. `setup/prepare.py` builds the data, the model and the engine, and resolves every "auto" into a frozen `RunPlan`.
3. `session.py` writes the run's folder, and runs the loop.
4. `finish/` averages the best checkpoints, and scores the result on the test sets.
"""
