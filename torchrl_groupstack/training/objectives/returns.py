"""Returns and advantages, as pure functions of arrays whose first dimension is time."""

import torch
from torch import Tensor


def discounted_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """Solve `sums[t] = terms[t] + decay[t] * sums[t + 1]`, with nothing after the last row.

    Each pass doubles the reach, so a run of T rows with a decay above 0 takes log2(T) passes.
    """
    sums, decay, reach = terms.clone(), decay[:-1], 1
    while decay.any():
        sums[:-reach] += decay * sums[reach:]
        decay, reach = decay[:-reach] * decay[reach:], 2 * reach
    return sums


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float | Tensor,
    lmbda: float | Tensor,
) -> Tensor:
    """Give GAE for rows that lie in runs, end to end. `done` marks the last row of each run.

        error[t] = reward[t] + gamma * (0 if terminated[t] else next_value[t]) - value[t]
        advantage[t] = error[t] + (0 if done[t] else gamma * lmbda * advantage[t + 1])

    The lambda-return is `value + advantage`. Later dimensions broadcast, so `[N, k]` rewards and
    values, `[N, 1]` flags and a `[k]` gamma serve k reward signals at once. `lmbda` may have a
    value for each row.
    """
    error = reward + gamma * next_value.masked_fill(terminated, 0) - value
    return discounted_sums(error, ~done * (gamma * torch.as_tensor(lmbda).to(error)))


def standardize(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Give the `[..., 1]` values that are counted mean 0 and deviation 1, and the others 0."""
    chosen = values if counted is None else values[counted]
    if chosen.numel() > 1:
        values = (values - chosen.mean()) / chosen.std().clamp_min(1e-4)
    return values if counted is None else values.where(counted.unsqueeze(-1), 0)
