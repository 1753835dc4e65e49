"""The parts of `scripts.benchmark`. Each trainer runs in a process of its own."""
