"""The transforms between per-agent keys and stacked groups."""
