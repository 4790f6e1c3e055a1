"""Holds stock mlagents-envs, which listens on every interface, to loopback in all tests."""

from scripts.loopback import hold_to_loopback

hold_to_loopback()
