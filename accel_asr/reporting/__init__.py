"""Everything that shows a run to its user: the live display, the logs, trackers, `status` and the HTML report."""
