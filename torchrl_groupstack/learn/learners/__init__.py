"""The algorithms: each improves one policy from batches of decisions."""
