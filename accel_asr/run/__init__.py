"""Building the parts of a run, and owning its folder."""
