"""Linear layers that multiply in 8 bits on a CPU, through oneDNN's kernels in torch.

Weights have one scale for each output, and inputs one for each token, so a token's rounding does
not depend on its batch. A few huge channels would take up the whole range of a scale. So both sides
are first turned by the same rotation, which spreads those channels out and keeps the product.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

BLOCK = 64
"""At most so many neighbouring channels are rotated together."""
LARGEST, ZERO = 127, 128
"""The largest size of a rounded number, and the byte that stands for an input of zero."""
_TINY = 1e-20
_IN_FP32: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
"""The kernel's arguments for an output that is not rounded, and has no activation."""


def float_type(dtype: torch.dtype) -> torch.dtype:
    """The type of all that is no linear layer's weight."""
    return torch.float32 if dtype == torch.int8 else dtype


@cache
def rotation(width: int) -> Tensor:
    """For one block of a layer with so many inputs: Hadamard's matrix, scaled to keep lengths."""
    matrix, pair = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < math.gcd(width, BLOCK):
        matrix = torch.kron(pair, matrix)
    return matrix / math.sqrt(len(matrix))


def _rotated(values: Tensor) -> Tensor:
    """[rows, width], from [..., width]."""
    width = values.shape[-1]
    matrix = rotation(width)
    return (values.reshape(-1, len(matrix)).float() @ matrix).view(-1, width)


class Int8Linear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = plain.in_features, plain.out_features
        self.bias = plain.bias
        self.weight = torch.empty(0)
        """Stock models ask it for the type and device of the layer's inputs."""
        rotated = _rotated(plain.weight.detach())
        # AVX2 adds two neighbouring products in 16 bits. Those cannot overflow if the sizes of the
        # two rounded weights add up to at most 128.
        pairs = rotated[:, ::2].abs().add_(rotated[:, 1::2].abs())
        self.scales = pairs.amax(1).clamp_(min=_TINY) / LARGEST
        rounded = rotated.div_(self.scales.unsqueeze(1)).round_().to(torch.int8)
        self.packed: Tensor = torch.ops.onednn.qlinear_prepack(rounded, None)
        """[inputs, outputs], in oneDNN's own layout."""
        self._no_offsets = torch.zeros(self.out_features, dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        rotated = _rotated(inputs)
        largest = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
        scales = largest.clamp_(min=_TINY).div_(LARGEST)
        rounded = rotated.div_(scales).add_(ZERO + 0.5).to(torch.uint8)
        weights = self.packed, self.scales, self._no_offsets
        products = torch.ops.onednn.qlinear_pointwise(rounded, 1.0, ZERO, *weights, None, *_IN_FP32)
        if self.bias is None:
            outputs: Tensor = products.mul_(scales)
        else:
            outputs = torch.addcmul(self.bias.detach(), products, scales, out=products)
        return outputs.view(*inputs.shape[:-1], self.out_features)


def quantize(model: nn.Module) -> None:
    """Replace a model's plain linear layers, one at a time, so that its memory only falls."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Linear) and layer.in_features % 2 == 0:
            model.set_submodule(name, Int8Linear(layer))
