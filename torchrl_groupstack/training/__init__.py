"""Networks, losses and export for agents that skip decisions, die, or have masked actions."""

from torchrl_groupstack.training import released  # noqa: F401
from torchrl_groupstack.training.export.model import export_onnx, export_policy
from torchrl_groupstack.training.groups.actor import make_actor
from torchrl_groupstack.training.groups.advantage import DecisionGAE
from torchrl_groupstack.training.groups.critic import make_critic
from torchrl_groupstack.training.groups.flat import flat_keys
from torchrl_groupstack.training.groups.loss import MaskedPPOLoss
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.normalizer import update_normalization
from torchrl_groupstack.training.networks.poca import POCACritic
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.objectives.imitation import GAIL, cloning_loss
from torchrl_groupstack.training.objectives.intrinsic import RND, Curiosity
from torchrl_groupstack.training.objectives.ppo import clipped_policy_loss, clipped_value_loss
from torchrl_groupstack.training.objectives.sac import HybridSACLoss
from torchrl_groupstack.training.specs import AgentSpec

__all__ = [
    "GAIL",
    "RND",
    "AgentSpec",
    "Backbone",
    "Curiosity",
    "DecisionGAE",
    "HybridSACLoss",
    "MaskedPPOLoss",
    "POCACritic",
    "Policy",
    "clipped_policy_loss",
    "clipped_value_loss",
    "cloning_loss",
    "export_onnx",
    "export_policy",
    "flat_keys",
    "make_actor",
    "make_critic",
    "update_normalization",
]
