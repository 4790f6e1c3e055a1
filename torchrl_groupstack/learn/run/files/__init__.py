"""A run's folder: what is written there and when, and what a run starts from."""
