"""Finding out, once for each model, which of our ways of running it equal its own.

The probe runs in fp32 whatever the precision of the work, since bf16's rounding would hide a wrong
mask. So that this is cheap for a large model, it loads only the first layers.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers
from torch import Tensor, nn

from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.errors import first_line
from mmicl.io.files import cache_root, read_cache, to_json, write_cache
from mmicl.models import weights
from mmicl.models.chat.processor import Unsupported, probe_image
from mmicl.models.chat.template import ChatTemplate
from mmicl.models.chat.tokens import ChatTokenizer
from mmicl.models.features import FeatureStore
from mmicl.models.transformers_compat import is_layer, is_siglip_mlp

TOLERANCE = 2e-3
_WINDOW = 24
_KEY_BUDGETS = ("index_topk", "indexer_budget")
_IMAGES = {"wide": (150, 70), "tall": (90, 130)}
_SHOWN = (Role("user"), Image("wide"), "What is it?", Role("assistant"), "A fig", Role("user"))
_PROMPTS = [
    Prompt((*_SHOWN, Image("tall"), "And this?")),
    Prompt((*_SHOWN, Image("wide"), Image("tall"))),
]
_PROMPTS.append(Prompt((Role("user"), "See ", Image("tall"), " What is it?")))
_ANSWER = "a b c d"
"""A second answer is this one less its last token, so that one stock pass scores both."""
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
    stacked: bool = False
    """Its `forward` takes all images' features as one tensor, and not as a list."""


def assumed(tokens: ChatTokenizer) -> Abilities:
    """What a model's config tells, without its weights."""
    processor = tokens.processor
    return Abilities(depth=_depth(processor.stock_config), stacked=processor.family.stacked)


def remembered(build: Callable[..., Any], tokens: ChatTokenizer) -> Abilities:
    """Raises `Unsupported` if even the plainest way differs. `build` makes the backbone."""
    path = cache_root() / "probes" / "v4" / f"{tokens.processor.fingerprint}.json"
    if known := _read(path):
        return known
    with _one_at_a_time(path):  # The other ranks wait, and then read what this one has learnt.
        if not (known := _read(path)):
            known = _probe_or_refuse(build, tokens)
            write_cache(path, to_json(asdict(known)))
    return known


def _read(path: Path) -> Abilities | None:
    try:
        return Abilities(**json.loads(read_cache(path) or b""))
    except (ValueError, TypeError):
        return None


@contextmanager
def _one_at_a_time(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # A cache that is read-only, or has no locks.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        yield


def _probe_or_refuse(build: Callable[..., Any], tokens: ChatTokenizer) -> Abilities:
    own = tokens.template
    if tokens.config.think:  # One that thinks could score no answer.
        tokens.use(ChatTemplate(tokens.processor.stock))
    try:
        with torch.no_grad(), weights.quietly():
            return _probe(build, tokens)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        raise Unsupported(
            f"it cannot run from cached features ({first_line(error):.200})"
        ) from error
    finally:
        tokens.use(own)


def _depth(config: Any) -> int:
    vision = getattr(config, "vision_config", None)
    return 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())


def _shallow(tokens: ChatTokenizer) -> Any:
    """The model's first layers, one of each kind at least, with a window that a probe outruns."""
    config = copy.deepcopy(tokens.processor.stock_config)
    config.update(tokens.processor.model_changes)
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    kinds = list(getattr(text, "layer_types", None) or [])
    needed = max(2, _depth(config), *(kinds.index(kind) + 2 for kind in kinds))
    if needed < (layers := text.num_hidden_layers):
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == layers and "layer" in name:
                setattr(text, name, value[:needed])
        text.num_hidden_layers = needed
        if getattr(text, "num_kv_shared_layers", 0):  # The last goes on reading another's keys.
            text.num_kv_shared_layers = 1
    for name in ("sliding_window", "attention_chunk_size"):
        if getattr(text, name, None):
            setattr(text, name, min(getattr(text, name), _WINDOW))
    from_the_end = getattr(config, "vision_feature_layer", -1) in (-1, -2)
    if vision and from_the_end and _depth(config) == 1 and "num_hidden_layers" in vars(vision):
        vision.num_hidden_layers = 1  # Most of a probe's time goes to these layers.
    model_class, folder = transformers.AutoModelForImageTextToText, tokens.processor.base.folder
    with torch.random.fork_rng(devices=[]):  # Weights that stay random are the same each time.
        torch.manual_seed(0)
        stock = weights.load_pretrained(
            model_class, folder, torch.float32, whole=False, config=config
        )
    for module in list(stock.modules()):
        if is_layer(module) and is_siglip_mlp(getattr(module, "mlp", module)):
            module.mlp = nn.Identity()  # It takes each patch alone, so no fast path depends on it.
    return stock.eval()


def _probe(build: Callable[..., Any], tokens: ChatTokenizer) -> Abilities:
    def images(name: str) -> Any:
        return probe_image(*_IMAGES[name])

    stock, cpu = _shallow(tokens), torch.device("cpu")
    tokens.measure(_IMAGES, images)
    runs = [_stock_scores(stock, tokens, prompt, images) for prompt in _PROMPTS]
    expected = torch.stack([scores for scores, _ in runs])
    answer = tokens.answer_ids(_ANSWER)[:-1]
    answers = [[answer, answer[:-1]]] * len(_PROMPTS)

    def equal(read: Callable[[], Tensor]) -> bool:
        try:
            scores = read()
        except _FAILURES:
            return False
        return bool(((scores - expected[: len(scores)]).abs() < TOLERANCE).all())

    backbone = build(stock, tokens, Abilities(stacked=runs[0][1]))
    store = FeatureStore(backbone.freeze([], cpu, torch.float32))
    watched = [_watched(tokens, prompt) for prompt in _PROMPTS]
    inputs = replace(store.inputs(_PROMPTS, tokens, images), supervised=watched)
    prompts = backbone.embed(inputs)
    # Attention that picks its keys does so only in prompts far longer than these.
    picks_keys = any(hasattr(stock.config.get_text_config(), name) for name in _KEY_BUDGETS)
    if picks_keys or not equal(
        lambda: backbone.decoder.read(prompts, answers, [[0, 2], [1]]).log_probabilities
    ):
        backbone.abilities = replace(backbone.abilities, packs=False)
        plain = backbone.decoder.read(prompts, answers).log_probabilities
        if not equal(lambda: plain):
            gap = float((plain - expected).abs().max())
            raise Unsupported(f"from cached features, its log-probabilities are off by {gap:.2g}")

    def after_a_prefix() -> Tensor:
        cut, decoder = prompts[0].starts[-1] - 1, backbone.decoder
        rests = [p.after(cut) for p in prompts[:2]]
        past = decoder.start(prompts[0].before(cut))
        return torch.as_tensor(decoder.read(rests, answers[:2], past=past).log_probabilities)

    depth = inputs.features[0].shape[-1] // stock.get_input_embeddings().embedding_dim
    shares = not picks_keys and equal(after_a_prefix)
    abilities: Abilities = replace(backbone.abilities, shares=shares, depth=depth)
    backbone = stock = None  # One copy of the weights at a time.
    del store

    def while_projecting() -> Tensor:
        other = build(_shallow(tokens), tokens, abilities)
        if "projection" not in other.image_groups:
            raise KeyError("projection")
        cached = FeatureStore(other.freeze(["projection"], cpu, torch.float32))
        own = replace(cached.inputs(_PROMPTS, tokens, images), supervised=watched)
        return torch.as_tensor(other(own, answers))

    return replace(abilities, projects=equal(while_projecting))


def _watched(tokens: ChatTokenizer, prompt: Prompt) -> list[int]:
    """Some of a prompt's own tokens, which count towards its first answer's score.

    They follow an image's first slots, where a wrong mask shows even in the last layer. Prompts
    that are also read after a prefix have none.
    """
    if prompt is not _PROMPTS[-1]:
        return []
    first = tokens.prompt_ids(prompt).index(tokens.slot_id)
    return [first + 1, first + 2]


def _stock_scores(
    stock: Any, tokens: ChatTokenizer, prompt: Prompt, images: Any
) -> tuple[Tensor, bool]:
    """From pixels, by the model's own processor and `forward`; and whether it stacks features."""
    template, own, watched = tokens.template, tokens.prompt_ids(prompt), _watched(tokens, prompt)
    shown = [tokens.processor.squash(images(name)) for name in prompt.images]
    ids = own + tokens.answer_ids(_ANSWER)[:-1]
    inputs = template.stock_inputs(prompt, shown, template.opening + _ANSWER).to(torch.float32)
    if inputs["input_ids"][0].tolist() != ids:
        raise Unsupported("its processor gives an image other tokens than it says")
    places = torch.tensor([*watched, *range(len(own), len(ids))])
    output = stock(**inputs, logits_to_keep=places - 1)
    logits = output.logits[0]
    if len(logits) == len(ids):  # Some models keep them all.
        logits = logits[places - 1]
    each = logits.log_softmax(-1).gather(-1, torch.tensor(ids)[places, None])
    scores = torch.stack([each.sum(), each[len(watched) : -1].sum()])
    return scores, isinstance(output.image_outputs.pooler_output, Tensor)
