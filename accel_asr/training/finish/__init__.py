"""What happens after the last step: averaging, choosing the result, and testing it. Start at `finishing.py`."""
