"""Runs a model on one process or on many, and hides from the rest of the package how that is done.

An *engine* is one way to do it: a single process, DDP, FSDP or DeepSpeed's ZeRO. Only this package tells them apart.
It also chooses the device and the precision, measures memory, and watches for requests to stop.
"""
