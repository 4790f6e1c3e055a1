"""The VMAS key convention, and the wrapper that gives it to any env."""
