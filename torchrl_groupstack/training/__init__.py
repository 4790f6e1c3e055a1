"""TorchRL modules for groups whose agents skip decisions, die, or have masked or hybrid actions."""

from torchrl_groupstack.training.actor import make_actor
from torchrl_groupstack.training.advantage import DecisionGAE
from torchrl_groupstack.training.backbone import Backbone
from torchrl_groupstack.training.critic import make_critic
from torchrl_groupstack.training.export.model import export_onnx, export_policy
from torchrl_groupstack.training.loss import MaskedPPOLoss
from torchrl_groupstack.training.normalizer import update_normalization
from torchrl_groupstack.training.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec

__all__ = [
    "AgentSpec",
    "Backbone",
    "DecisionGAE",
    "MaskedPPOLoss",
    "Policy",
    "export_onnx",
    "export_policy",
    "make_actor",
    "make_critic",
    "update_normalization",
]
