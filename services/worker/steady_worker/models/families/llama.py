"""Llama 2 and 3, and the models that keep their architecture, such as Yi and SmolLM2."""

from steady_worker.checkpoints.config import Config
from steady_worker.models.families.blocks import Blocks, attention, decoder, head_dim, mlp
from steady_worker.models.rope import read_rope
from steady_worker.models.spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    def blocks(layer: str, index: int) -> Blocks:
        return attention(config, layer), mlp(config, f"{layer}.mlp")

    return decoder(config, read_rope(config, head_dim(config)), blocks)
