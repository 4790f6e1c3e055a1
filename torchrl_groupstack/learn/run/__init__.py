"""What a run keeps and shows: its folder, checkpoints, lessons, opponents and reports."""
