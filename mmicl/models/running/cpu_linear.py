"""Linear layers for a CPU with bf16, whose weights are put in oneDNN's own layout once.

A plain layer has that done at every call, which is half the cost of a pass over few tokens.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

DECODER_LAYERS = {
    "lm_head",
    *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")),
}
"""Stock decoders only call these. Of some others, they read the weight."""
_USUAL_TOKENS = 1024
"""A weight's layout is chosen for so many, and serves any number."""


class PackedLinear(nn.Module):
    """It takes no gradient. A GELU that follows needs no pass of its own."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias, self.then_gelu = plain.bias, False
        self.weight = plain.weight.new_empty(0)
        """Stock models ask it for the type and device of the layer's inputs."""
        self._packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.data, _USUAL_TOKENS)

    def forward(self, inputs: Tensor) -> Tensor:
        kind, form = ("gelu", "tanh") if self.then_gelu else ("none", "")
        kernel = torch.ops.mkldnn._linear_pointwise
        outputs: Tensor = kernel(inputs, self._packed, self.bias, kind, [], form)
        return outputs


def pack(model: nn.Module, only: Collection[str] | None = None) -> None:
    """Replace a model's plain linear layers one at a time, or `only` those of some names."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Linear) and (only is None or name.rpartition(".")[2] in only):
            model.set_submodule(name, PackedLinear(layer))
