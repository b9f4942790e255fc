"""What a model costs to train, in bytes and in operations, from the shapes of its modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from mmicl.models import weights
from mmicl.models.backbone import Backbone, ImageCosts
from mmicl.models.transformers_compat import is_layer

_FP32 = 4
_LOGIT_COPIES = 3
"""In fp32, of each target token's logits: themselves, their log-softmax, and a gradient."""
_WORKING_LAYERS = 1.5
"""What the layer at work holds beside what is kept, in units of what one layer keeps."""


@dataclass(frozen=True)
class Layer:
    weights: int
    """Those that a token passes through."""
    trained: int
    kept: int
    """Values for each token, until the backward pass."""


@dataclass(frozen=True)
class Costs:
    """In numbers of values, whatever their precision."""

    encoder_weights: int
    weights: int
    """Of the part that the engine holds."""
    layer_weights: int
    """Those of the language model's layers, which 4 bits would hold."""
    trained: int
    largest_weight: int
    image: ImageCosts
    layers: Sequence[Layer]
    """Those that read the prompt."""
    answer_layers: Sequence[Layer]
    """T5's decoder."""
    backward_layers: int
    """How many of `layers` the backward pass goes through."""
    hidden: int
    heads: int
    vocabulary: int
    attention_dropout: bool

    @classmethod
    def of(cls, backbone: Backbone) -> "Costs":
        """Call it when the trainable weights are chosen, and the encoder is still attached."""
        config = backbone.language_model.config.get_text_config()
        own = {n: m for n, m in backbone.named_modules() if n.startswith(backbone.text_prefix)}
        blocks = {name: module for name, module in own.items() if is_layer(module)}
        answering = {name for name in blocks if not backbone.is_causal and ".decoder." in name}
        layers = [_layer(block, config) for name, block in blocks.items() if name not in answering]
        named = weights.named_weights(backbone)
        trained = {name: weight.numel() for name, weight in named.items() if weight.requires_grad}
        in_blocks = tuple(f"{name}." for name in blocks)
        first = next((n for n, layer in enumerate(layers) if layer.trained), len(layers))
        from_the_start = any(not name.startswith(in_blocks) for name in trained)
        image = backbone.image_costs()
        return cls(
            encoder_weights=image.weights,
            weights=weights.count(backbone) - image.weights,
            layer_weights=sum(weights.count(block) for block in blocks.values()),
            trained=sum(trained.values()),
            largest_weight=max(weight.numel() for weight in named.values()),
            image=image,
            layers=layers,
            answer_layers=[_layer(blocks[name], config) for name in answering],
            backward_layers=len(layers) - (0 if from_the_start else first),
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            vocabulary=config.vocab_size,
            attention_dropout=bool(getattr(config, "dropout_rate", 0)),
        )

    def activations(
        self, sizes: np.ndarray, itemsize: int, *, checkpointing: bool, on_cpu: bool
    ) -> np.ndarray:
        """The bytes that each of some episodes takes in a micro-batch."""
        tokens, targets, images = (
            sizes[name].astype(float) for name in ("tokens", "target_tokens", "images")
        )
        kept = self.layers[len(self.layers) - self.backward_layers :]
        per_token = self._kept(kept, checkpointing) * itemsize
        per_target: float = self.vocabulary * (itemsize + _LOGIT_COPIES * _FP32)
        per_pair = 0.0
        if self.answer_layers:
            per_target += self._kept(self.answer_layers, checkpointing) * itemsize
            per_pair = 2 * self.heads * itemsize  # T5's bias of positions, with and without a mask.
            holding = _WORKING_LAYERS + (0 if checkpointing else len(kept))
            if on_cpu and self.attention_dropout:  # No fused kernel takes it: each score is kept.
                per_pair += holding * self.heads * 3 * _FP32
        per_image = self.image.kept * itemsize
        total = tokens * (per_token + tokens * per_pair) + targets * per_target + images * per_image
        return np.asarray(total)

    def _kept(self, layers: Sequence[Layer], checkpointing: bool) -> float:
        widest = max(layer.kept for layer in self.layers)
        if checkpointing:
            return len(layers) * self.hidden + (1 + _WORKING_LAYERS) * widest
        return sum(layer.kept for layer in layers) + _WORKING_LAYERS * widest

    def operations(self, sizes: np.ndarray, *, checkpointing: bool) -> np.ndarray:
        """To train on each of some episodes, once its images are encoded."""
        tokens, targets = (sizes[name].astype(float) for name in ("tokens", "target_tokens"))
        again = 2 if checkpointing else 1

        def per_token(layers: Sequence[Layer], backward: int) -> float:
            forward = sum(layer.weights + layer.trained for layer in layers)
            back = sum(layer.weights for layer in layers[len(layers) - backward :])
            return 2.0 * (forward + again * back)

        sees = 1 if self.answer_layers else 0.5
        attending = len(self.layers) + (1.5 + again) * self.backward_layers
        per_pair = 4 * self.hidden * sees * attending
        per_target: float = 4 * self.hidden * self.vocabulary
        per_target += per_token(self.answer_layers, len(self.answer_layers))
        reading = tokens * (per_token(self.layers, self.backward_layers) + tokens * per_pair)
        return np.asarray(
            reading + targets * per_target + sizes["images"] * self.image.trained_work
        )


def _layer(block: nn.Module, config: Any) -> Layer:
    """Each linear layer's output is kept, and so are the activation's and attention's."""
    modules = {name: module for name, module in block.named_modules() if ".lora_" not in name}
    linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    outputs = [linear.out_features for linear in linears.values()]
    kept = sum(outputs) + max(outputs) + config.hidden_size
    learning = [m for n, m in linears.items() if m.weight.requires_grad or n.endswith("base_layer")]
    kept += sum({linear.in_features for linear in learning})  # Those of one size share an input.
    for name, module in modules.items():
        weight = getattr(module, "weight", None)
        if name.endswith("norm") and weight is not None and len(weight) != config.hidden_size:
            kept += len(weight) * config.num_attention_heads  # Each head is normalised.
    used = weights.count(block)
    for experts in (weight for weight in block.parameters() if weight.dim() == 3):
        if chosen := getattr(config, "num_experts_per_tok", 0):
            kept += chosen * (experts.shape[1] + experts.shape[2])
            used -= (len(experts) - chosen) * experts[0].numel()
    trained = sum(weight.numel() for weight in block.parameters() if weight.requires_grad)
    return Layer(used, trained, kept)
