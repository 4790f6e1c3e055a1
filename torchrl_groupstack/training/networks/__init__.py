"""Networks on flat rows of plain tensors."""
