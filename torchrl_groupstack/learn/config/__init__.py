"""The YAML file and the flags, read into settings. Nothing here imports torch."""
