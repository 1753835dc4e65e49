"""Builds the parts that the loop needs, and checks them before anything is written. Start at `prepare.py`."""
