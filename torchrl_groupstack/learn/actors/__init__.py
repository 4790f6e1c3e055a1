"""The game's side of a run: in the loop's own thread, in another, or on a Ray cluster."""
