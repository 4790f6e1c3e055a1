"""The YAML file and the flags, read into settings. Nothing here imports torch."""

from torchrl_groupstack.learn.config.loading import ConfigError, load_settings

__all__ = ["ConfigError", "load_settings"]
