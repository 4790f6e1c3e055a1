"""`python -m torchrl_groupstack.check`: play a Unity build at random, and report on it."""
