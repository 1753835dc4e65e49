"""Finds the checkpoint to continue from, and adapts its state to this session. Start at `start_plan.py`."""
