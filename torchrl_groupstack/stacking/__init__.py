"""The transforms between per-agent keys and stacked groups.

Read `transform` first. It makes a `plan` from the env's specs, which compiles to a `table`. All
`steps` are a `move` along that table, of `tensors`. The `specs` take the same move, once.
"""
