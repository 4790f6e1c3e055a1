"""Other libraries' envs as a `Game`, and the link as one of theirs."""
