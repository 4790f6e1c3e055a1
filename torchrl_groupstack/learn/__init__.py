"""`groupstack-learn`: train from the configuration file and flags of `mlagents-learn`."""
