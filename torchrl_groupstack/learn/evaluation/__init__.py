"""Which episodes of an evaluation count, and what they show."""
