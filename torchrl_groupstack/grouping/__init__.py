"""Who goes in which group and row, worked out from specs alone."""
