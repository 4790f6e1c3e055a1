"""Returns, losses and intrinsic rewards, on flat rows."""
