"""Actors, critics, advantages and losses for `[areas, seats]` data."""
