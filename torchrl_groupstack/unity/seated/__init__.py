"""A scene as fixed seats in areas: `UnityGroupEnv`."""
