"""What people see of a run: summaries, loggers, curves and warnings."""
