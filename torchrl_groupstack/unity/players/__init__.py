"""Launching, restarting and stepping players."""
