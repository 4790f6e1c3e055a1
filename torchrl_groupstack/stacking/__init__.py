"""The transforms between per-agent keys and stacked groups.

Read `transform` first. It makes a `plan` from the env's specs, which compiles to a `table`. A
`move` along that table stacks the `leaves`, be they `tensors` or `specs`. Most steps can take a
`shortcut`.
"""
