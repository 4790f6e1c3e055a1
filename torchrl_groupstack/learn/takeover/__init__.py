"""Going on from weights that were made elsewhere: by `mlagents-learn`, or for an earlier game."""
