"""Transformers' `grouped_mm` experts, which Mixtral's layer has and NLLB-MoE's has not."""

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from gshard_moe.config import Config


class GroupedLayer(torch.nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        model = config.model
        # Its experts are gated, so two thirds of the hidden width make equal FLOPs. That is
        # rounded down to whole tiles.
        tile = model.hidden // 32
        settings = MixtralConfig(
            hidden_size=model.width,
            intermediate_size=model.hidden * 2 // 3 // tile * tile,
            num_local_experts=model.num_experts,
            hidden_act="relu",
            experts_implementation="grouped_mm",
        )
        self.block = MixtralSparseMoeBlock(settings)

    def forward(self, x_BLM: torch.Tensor) -> torch.Tensor:
        if x_BLM.dtype == torch.float32:
            return self.block(x_BLM)
        # Autocast passes `grouped_mm` over, which would leave its products in float32.
        weights = {name: w.to(x_BLM.dtype) for name, w in self.block.named_parameters()}
        return torch.func.functional_call(self.block, weights, x_BLM)
