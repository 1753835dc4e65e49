"""Measures word times, `align`, `audit` and `label`. Each script makes its material from the shared speech.

They score test splits. With `--tuning` they take training or validation data instead, on which settings are chosen.
"""
