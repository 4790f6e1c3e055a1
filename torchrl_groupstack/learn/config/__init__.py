"""The YAML file and the flags, read into settings. Nothing here imports torch."""

from torchrl_groupstack.learn.config.loading import load_settings as load_settings
