from functools import partial

from torchrl_groupstack import UnityGroupEnv

# With no warm-up, a test's scripted events fall on known steps.
plain_env = partial(UnityGroupEnv, warmup_steps=0, agent_flags=True)
