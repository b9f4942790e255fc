"""Finding out, once for each model, which of our ways of running it equal its own.

The probe runs in fp32 whatever the precision of the work, since bf16's rounding would hide a wrong
mask. So that this is cheap for a large model, it loads only the first layers.
"""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.errors import first_line
from mmicl.io.files import cache_root, read_cache, to_json, write_cache
from mmicl.models import weights
from mmicl.models.chat.processor import Unsupported, probe_image
from mmicl.models.chat.template import ChatTemplate
from mmicl.models.chat.tokens import ChatTokenizer
from mmicl.models.features import FeatureStore

TOLERANCE = 2e-3
_WINDOW = 24
_IMAGES = {"wide": (150, 70), "tall": (90, 130)}
_SHOWN = (Role("user"), Image("wide"), "What is it?", Role("assistant"), "A fig", Role("user"))
_PROMPTS = [Prompt((*_SHOWN, Image("tall"), "And this?")), Prompt((*_SHOWN, Image("wide")))]
_PROMPTS.append(Prompt((Role("user"), "See ", Image("tall"), " What is it?")))
_ANSWERS = ["a b c", "d e"]
_FAILURES = (TypeError, ValueError, AttributeError, KeyError, IndexError, RuntimeError)


@dataclass(frozen=True)
class Abilities:
    """Which fast paths are exact for a model."""

    packs: bool = True
    """Sequences can share a row."""
    shares: bool = True
    """Prompts can go on from the cache of a common start."""
    projects: bool = True
    """Its projector can run apart from its vision tower, and so can train."""
    depth: int = 1
    """How many layers an image's features enter."""


def remembered(build: Callable[..., Any], tokens: ChatTokenizer) -> Abilities:
    """Raises `Unsupported` if even the plainest way differs. `build` makes the backbone."""
    path = cache_root() / "probes" / "v2" / f"{tokens.processor.fingerprint}.json"
    with suppress(ValueError, TypeError):
        return Abilities(**json.loads(read_cache(path) or b""))
    own = tokens.template
    tokens.use(ChatTemplate(tokens.processor.stock))  # One that thinks could score no answer.
    try:
        with torch.no_grad():
            found = _probe(build, tokens)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        raise Unsupported(
            f"it cannot run from cached features ({first_line(error):.200})"
        ) from None
    finally:
        tokens.use(own)
    write_cache(path, to_json(asdict(found)))
    return found


def _shallow(tokens: ChatTokenizer) -> Any:
    """The model's first layers, one of each kind at least, with a window that a probe outruns."""
    config = copy.deepcopy(tokens.processor.stock_config)
    config.update(tokens.processor.model_changes)
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    kinds = list(getattr(text, "layer_types", None) or [])
    entered = len(getattr(vision, "deepstack_visual_indexes", ()))
    needed = max(2, entered + 1, *(kinds.index(kind) + 2 for kind in kinds))
    text.num_hidden_layers = min(text.num_hidden_layers, needed)
    if kinds:
        text.layer_types = kinds[: text.num_hidden_layers]
    if getattr(text, "sliding_window", None):
        text.sliding_window = min(text.sliding_window, _WINDOW)
    from_the_end = getattr(config, "vision_feature_layer", -1) in (-1, -2)
    if vision and from_the_end and "num_hidden_layers" in vars(vision):
        vision.num_hidden_layers = min(vision.num_hidden_layers, 2)
    model_class, folder = transformers.AutoModelForImageTextToText, tokens.processor.base.folder
    return weights.load_pretrained(model_class, folder, torch.float32, config=config).eval()


def _probe(build: Callable[..., Any], tokens: ChatTokenizer) -> Abilities:
    def images(name: str) -> Any:
        return probe_image(*_IMAGES[name])

    stock, cpu = _shallow(tokens), torch.device("cpu")
    tokens.measure(_IMAGES, images)
    expected = torch.stack([_stock_scores(stock, tokens, prompt, images) for prompt in _PROMPTS])
    answers = [[tokens.answer_ids(text)[:-1] for text in _ANSWERS]] * len(_PROMPTS)

    def equal(read: Callable[[], Tensor]) -> bool:
        try:
            found = read()
        except _FAILURES:
            return False
        return bool(((found - expected[: len(found)]).abs() < TOLERANCE).all())

    backbone = build(stock, tokens, Abilities())
    store = FeatureStore(backbone.freeze([], cpu, torch.float32))
    prompts = backbone.embed(inputs := store.inputs(_PROMPTS, tokens, images))
    decoder, rows = backbone.decoder, [[0, 2], [1]]
    if not equal(lambda: decoder.read(prompts, answers, rows).log_probabilities):
        decoder = replace(decoder, packs=False)
        plain = decoder.read(prompts, answers).log_probabilities
        if not equal(lambda: plain):
            gap = float((plain - expected).abs().max())
            raise Unsupported(f"from cached features, its log-probabilities are off by {gap:.2g}")

    def after_a_prefix() -> Tensor:
        cut = prompts[0].starts[-1] - 1
        rests, past = [p.after(cut) for p in prompts[:2]], decoder.start(prompts[0].before(cut))
        return torch.as_tensor(decoder.read(rests, answers[:2], past=past).log_probabilities)

    found = Abilities(decoder.packs, equal(after_a_prefix))
    depth = inputs.features[0].shape[-1] // stock.get_input_embeddings().embedding_dim
    del backbone, store, stock

    def while_projecting() -> Tensor:
        other = build(_shallow(tokens), tokens, found)
        if "projection" not in other.image_groups:
            raise KeyError("projection")
        cached = FeatureStore(other.freeze(["projection"], cpu, torch.float32))
        return torch.as_tensor(other(cached.inputs(_PROMPTS, tokens, images), answers))

    return replace(found, projects=equal(while_projecting), depth=depth)


def _stock_scores(stock: Any, tokens: ChatTokenizer, prompt: Prompt, images: Any) -> Tensor:
    """From pixels, by the model's own processor and `forward`."""
    template, scores = tokens.template, []
    shown = [tokens.processor.squash(images(name)) for name in prompt.images]
    for text in _ANSWERS:
        ids = tokens.answer_ids(text)[:-1]
        inputs = template.stock_inputs(prompt, shown, template.opening + text)
        if inputs["input_ids"][0].tolist() != tokens.prompt_ids(prompt) + ids:
            raise Unsupported("its processor gives an image other tokens than it says")
        logits = stock(**inputs, logits_to_keep=len(ids) + 1).logits[0, -len(ids) - 1 : -1]
        scores.append(logits.log_softmax(-1)[range(len(ids)), ids].sum())
    return torch.stack(scores)
