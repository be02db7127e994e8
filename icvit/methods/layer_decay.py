"""How a backbone's parameters are optimised, in any objective."""

from icvit.models.vit import ViT
from icvit.training.config import OptimizerConfig
from icvit.training.objective import ParameterRule


def backbone_rule(backbone: ViT, parameter_name: str, config: OptimizerConfig) -> ParameterRule:
    """Layer decay: the nearer the input, the lower the rate."""
    scale = config.layer_decay ** (len(backbone.blocks) + 1 - backbone.depth_of(parameter_name))
    return ParameterRule("backbone", scale * (config.patch_lr if parameter_name.startswith("patch_embed") else 1))
