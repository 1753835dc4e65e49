"""Checks of published models at their real size, which `make test-models` runs. They download about 9 GB."""
