"""Networks, losses and export for agents that skip decisions, die, or have masked actions."""

from torchrl_groupstack.training.actor import make_actor
from torchrl_groupstack.training.advantage import DecisionGAE
from torchrl_groupstack.training.backbone import Backbone
from torchrl_groupstack.training.critic import make_critic
from torchrl_groupstack.training.export.model import export_onnx, export_policy
from torchrl_groupstack.training.flat import flat_keys
from torchrl_groupstack.training.imitation import GAIL, cloning_loss
from torchrl_groupstack.training.intrinsic import RND, Curiosity
from torchrl_groupstack.training.loss import MaskedPPOLoss
from torchrl_groupstack.training.normalizer import update_normalization
from torchrl_groupstack.training.poca import POCACritic
from torchrl_groupstack.training.policy import Policy
from torchrl_groupstack.training.ppo import clipped_policy_loss, clipped_value_loss
from torchrl_groupstack.training.sac import HybridSACLoss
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
