"""The transforms between per-agent keys and stacked groups.

Read `transform` first. It makes a `plan` from the env's specs, which compiles to a `table`. Each
step is a `move` along that table, of `tensors` or of `specs`. Most steps can take a `shortcut`.
"""
