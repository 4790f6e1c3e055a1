"""Keeping forbidden choices from the game."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

FORBIDDEN_CHOICE = (
    "The policy picked a choice that 'action_mask' forbids in %s, so a random legal one was sent. "
    "The stored action is still the policy's own, and it will learn to avoid such choices. To rule "
    "them out, give it the mask: use make_actor, MaskedCategorical, or the action_mask_key of "
    "QValueModule and EGreedyModule."
)


def draw(allowed: Tensor, branches: Sequence[int]) -> Tensor:
    """Choose evenly among the allowed choices of each branch."""
    scores = torch.rand(allowed.shape, device=allowed.device).masked_fill(~allowed, -1)
    choices = [branch.argmax(-1) for branch in scores.split(list(branches), -1)]
    return torch.stack(choices, -1) if len(choices) > 1 else choices[0]


def is_allowed(choices: Tensor, allowed: Tensor, branches: Sequence[int]) -> Tensor:
    """Look `[*rows, branches]` choices up in a `[*rows, sum(branches)]` mask."""
    return allowed.gather(-1, choices + choices.new_tensor([0, *accumulate(branches[:-1])]))


def made_legal(choices: Tensor, allowed: Tensor, branches: Sequence[int]) -> Tensor:
    """Draw the forbidden choices again. The other branches of their rows stay."""
    drawn = draw(allowed, branches).reshape(choices.shape)
    return choices.where(is_allowed(choices, allowed, branches), drawn)
