"""How a fresh Q-Former and projection start: by keeping what the vision model knows."""

from typing import Any

import torch
from torch import nn
from transformers import InstructBlipQFormerConfig, InstructBlipQFormerModel

from mmicl.errors import UserError
from mmicl.models.config import Assembly

# How much louder than its query a cross-attention's output starts.
_PASS_THROUGH_GAIN = 4.0
# The share of the features' energy that is common to all pictures. Varied photographs have 0.2.
_ALIKE = 0.5
_FEWEST_TO_FIT = 8
# By how much the class token's attention score starts above a patch's.
_FOCUS, _RIDGE = 12.0, 1e-3
# A view's gate outweighs any feature, and the view outweighs its input and Adam's first steps.
_GATE, _SHARPNESS, _VIEW_GAIN = 3.0, 3.0, 20.0


@torch.no_grad()
def fresh_qformer(plan: Assembly, vision_width: int) -> tuple[Any, nn.Parameter]:
    """A Q-Former that starts by handing on the vision model's features.

    From a random start it learns only what tells the training classes apart, and forgets the
    rest of what the vision model knows.
    """
    settings = plan.qformer_config | {"encoder_hidden_size": vision_width}
    qformer: Any = InstructBlipQFormerModel(InstructBlipQFormerConfig(**settings))
    for layer in qformer.encoder.layer:
        if layer.has_cross_attention:
            nn.init.eye_(layer.crossattention.attention.value.weight)
            nn.init.eye_(layer.crossattention.output.dense.weight).mul_(_PASS_THROUGH_GAIN)
        layer.output_query.dense.weight.zero_()
    queries = torch.randn(1, plan.queries, qformer.config.hidden_size) * 0.02
    if plan.views:
        queries = _give_views(qformer, plan.queries, vision_width)
    return qformer, nn.Parameter(queries)


def _give_views(qformer: Any, count: int, width: int) -> torch.Tensor:
    """Make each query's output the features under signs of its own. Returns the queries.

    One attention head of the language model compares two pictures in a few of their dimensions,
    which is far less exact than in all. Each view gives that head an independent look.

    A query is marked in a dimension that the features leave free. Its mark opens two units of the
    feed-forward layer for each feature x, as gelu(g + x) - gelu(g - x) is 2x for a large g, and
    0 for a very negative one.
    """
    config, layer = qformer.config, qformer.encoder.layer[-1]
    if config.hidden_size <= width + count or config.intermediate_size < 2 * width * count:
        raise UserError(
            f"model.assemble.views needs a Q-Former with a hidden_size above {width + count} and "
            f"an intermediate_size of {2 * width * count}."
        )
    axes = torch.eye(config.hidden_size)
    features, marks, blank = axes[:width], axes[width : width + count], axes[-1]
    gates = 2 * (marks - blank) - (marks - blank).sum(0)  # Its own mark, less the others.
    both = torch.cat([features, -features])
    signs = torch.randint(2, (count, config.hidden_size)) * 2 - 1
    into, out = layer.intermediate_query.dense.weight, layer.output_query.dense.weight
    into[: 2 * width * count] = (both + _GATE * gates.unsqueeze(1)).flatten(0, 1) * _SHARPNESS
    out[:, : 2 * width * count] = (both * signs.unsqueeze(1)).flatten(0, 1).T * _VIEW_GAIN
    return marks.unsqueeze(0).clone()


@torch.no_grad()
def fit(qformer: Any, features: torch.Tensor) -> None:
    """Aim a fresh Q-Former, given some pictures' features: [pictures, tokens, width]."""
    if len(features) < _FEWEST_TO_FIT:
        return
    features = features.float()
    direction = _class_token_direction(features)
    read = torch.einsum("pt,ptw->pw", (features @ direction).softmax(1), features)
    for layer in qformer.encoder.layer:
        if layer.has_cross_attention:
            _look_along(layer.crossattention.attention, direction, qformer.config)
            _centre(layer.crossattention, read)


def _class_token_direction(features: torch.Tensor) -> torch.Tensor:
    """Scores the class token above the patches, as it says more of a picture than their mean."""
    tokens = features.flatten(0, 1)
    spread, apart = tokens.T.cov(), features[:, 0].mean(0) - tokens.mean(0)
    ridge = _RIDGE * spread.diagonal().mean() + 1e-12
    direction = torch.linalg.solve(spread + ridge * torch.eye(len(spread)), apart)
    return torch.as_tensor(direction * _FOCUS / max(float(direction @ apart), 1.0))


def _look_along(attention: Any, direction: torch.Tensor, config: Any) -> None:
    """Add a token's part along a direction to every head's score for it."""
    size = config.hidden_size // config.num_attention_heads
    attention.key.weight[::size] = direction
    attention.query.weight[::size] = 0
    attention.query.bias[::size] = size**0.5


def _centre(cross: Any, read: torch.Tensor) -> None:
    """Where pictures are much alike, hand on only how they differ.

    Otherwise the part that they share drowns the rest, and both stages take far longer to start.
    """
    shared = float(read.mean(0).square().sum() / read.square().sum(1).mean())
    if _ALIKE < shared < 1:
        value, output = cross.attention.value, cross.output.dense
        output.weight.mul_(max(1 - shared, 0.01) ** -0.5)
        output.bias.sub_(output(value(read.mean(0).to(value.weight))))


@torch.no_grad()
def fresh_projection(width: int, language: Any) -> nn.Linear:
    """A projection that keeps angles, with outputs as large as the word embeddings."""
    words = language.get_input_embeddings().weight.float()
    projection = nn.Linear(width, words.shape[1])
    gain = words.square().mean().sqrt() * max(1.0, words.shape[1] / width) ** 0.5
    nn.init.orthogonal_(projection.weight).mul_(gain)
    projection.bias.zero_()
    return projection
