"""The parts of `scripts.benchmark`: its data, its clock, and one module for each trainer that it runs as a process."""
