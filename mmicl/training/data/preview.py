"""A data set's episodes exactly as a model reads them in training."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby

from mmicl.episodes.records import Episode
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.chat.layout import fitted_layout
from mmicl.models.config import LossOn, ModelConfig
from mmicl.models.loading import build_skeleton
from mmicl.models.tokens import PromptTokenizer
from mmicl.training.data.examples import ExampleMaker

OPEN, CLOSE = "⟦", "⟧"


@dataclass(frozen=True)
class Reading:
    id: str
    tokens: int
    images: int
    dropped_demonstrations: int
    text: str
    """The tokens decoded, with each run of slots counted, and those that carry loss in brackets."""
    loss: list[str]
    """Each span that carries loss."""


def read_as(
    config: ModelConfig, episodes: Sequence[Episode], images: ImageLoader, *, loss_on: LossOn
) -> list[dict[str, object]]:
    """It loads the model's tokenizer and processor, and no weights."""
    sizes = (images(digest).size for episode in episodes for digest in episode.image_hashes())
    backbone = build_skeleton(fitted_layout(config, sizes))
    tokens, readings = backbone.tokens, []
    maker = ExampleMaker(tokens, loss_on)
    for episode in episodes:
        tokens.measure(episode.image_hashes(), images)
        example = maker.unchecked(episode)
        ids = example.ids + example.answers[0]
        spans = _spans(tokens, ids, {*example.supervised, *range(len(example.ids), len(ids))})
        reading = Reading(
            id=episode.query.id,
            tokens=len(ids),
            images=len(example.keys),
            dropped_demonstrations=example.dropped_demonstrations,
            text="".join(f"{OPEN}{text}{CLOSE}" if loss else text for text, loss in spans),
            loss=[text for text, loss in spans if loss],
        )
        readings.append(asdict(reading))
    return readings


def _spans(
    tokens: PromptTokenizer, ids: Sequence[int], supervised: Collection[int]
) -> list[tuple[str, bool]]:
    spans = []
    for loss, places in groupby(range(len(ids)), supervised.__contains__):
        text = ""
        for name, run in groupby((ids[place] for place in places), tokens.name_of):
            some = list(run)
            counted = f"{name}×{len(some)}" if some[0] == tokens.slot_id else name * len(some)
            text += counted if name else tokens.tokenizer.decode(some)
        spans.append((text, loss))
    return spans
