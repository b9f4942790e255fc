"""What evaluation, audits and users ask of any model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from mmicl.episodes.formats import FLAT, Format
from mmicl.episodes.prompt import Image, Prompt, Segment, declare, frame, render_answers, truncate
from mmicl.episodes.records import Episode
from mmicl.episodes.replies import Decoding, Listener, plain
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import ImageInput, ImageLoader
from mmicl.io.images.sets import ImageSet

if TYPE_CHECKING:
    from mmicl.models.embedding import Encoding
    from mmicl.ways.way import Way

Parts = Sequence[str | ImageInput]
Label = TypeVar("Label")


def probabilities(scores: Sequence[float]) -> list[float]:
    """Candidates' log-probabilities as shares of their total."""
    return [float(share) for share in np.exp(np.array(scores) - np.logaddexp.reduce(scores))]


def _are_texts(items: object) -> bool:
    listed = isinstance(items, Collection) and not isinstance(items, str) and list(items)
    return bool(listed and all(isinstance(item, str) for item in listed))


def _checked_pairs(
    images: object, examples: Iterable[tuple[ImageInput, Label]]
) -> list[tuple[ImageInput, Label]]:
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise UserError("Give a list of images, even of one.")
    pairs = list(examples) if isinstance(examples, Iterable) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise UserError("Give at least one labelled example: a list of (image, label) pairs.")
    return pairs


class Representations(NamedTuple):
    """A model's hidden states for some prompts, each pooled over its tokens."""

    text: np.ndarray
    """[prompts, layers, width]: the mean over all tokens but the slots and the last."""
    image: np.ndarray
    """[prompts, layers, width]: the mean over the slots of all the prompt's images."""
    output: np.ndarray
    """[prompts, width]: the mean of the last layer's states that emit the prompt's target."""


class Predictor(ABC):
    """A model that answers prompts.

    Users call `generate`, `score` and `classify`. A new kind of model implements the two abstract
    methods, which take rendered prompts and a function that gives the image for a hash.
    """

    fingerprint: str = ""
    """Changes whenever the answers could. Saved predictions are keyed by it."""
    made_up_labels: bool = False
    """Whether the model was tuned on made-up labels, so that `classify` should speak in them."""
    trained_classes: frozenset[str] = frozenset()
    """The classes that training saw, where they are known."""
    training_images: ImageSet = ImageSet()
    """The images that training saw, where they are known. An evaluation leaves them out."""
    checkpoint: Path | None = None
    """Where it was loaded from. If that lists no training images, its run may know them."""
    settings: Mapping[str, Any] = {}
    """The model's settings and precision as they came to be, for results to record."""
    trained_weights: str = ""
    """A digest of the weights that mmicl trained. It ties results to a run and its exports."""
    parameters: int | None = None
    """The model's size, where it is known."""
    scores_any_text: bool = True
    """False for a model that can score only short words, and should otherwise generate."""
    format: Format = FLAT
    """How episodes are written out for it."""
    device_name: str = "auto"
    """The device that was asked for. The classifier's encoder runs there too."""
    least_new_tokens: int = 0
    """How long its replies may be by default, if that is more than usual: thinking takes room."""
    copies: int = 1
    """How many copies share its work. Callers hand it as many times the prompts at once."""
    follows_schemas: bool = False
    """Whether its replies can be constrained to a JSON Schema."""
    encoding: "Encoding | None" = None
    """What retrieval can share with it, if it runs here."""
    way: "Way | None" = None
    """The way of answering that it was loaded from. `generate` and `score` then answer in it."""

    @abstractmethod
    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        """The greedy answer to each prompt: a `CutReply` if it reached the limit unfinished."""

    @abstractmethod
    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        """The log-probability of each of a prompt's candidates, as a whole answer."""

    def check(self, decoding: Decoding) -> None:
        """Refuse what this model cannot follow. `reply` does so too, but for its whole batch."""
        if decoding.temperature:
            raise UserError("This model only takes the likeliest tokens. Leave out temperature.")
        if decoding.schema is not None:
            raise UserError("This model's replies cannot be held to a schema. Leave it out.")

    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        """Answer each prompt in its own way. The pieces that `listener` hears join to its reply.

        A model that has only `generate_prompts` is heard once for each prompt, at the end.
        """
        by_limit: dict[int, list[int]] = {}
        for row, decoding in enumerate(decodings):
            self.check(decoding)
            by_limit.setdefault(decoding.max_new_tokens, []).append(row)
        replies = [""] * len(prompts)
        for limit, rows in by_limit.items():
            written = self.generate_prompts([prompts[row] for row in rows], images, limit)
            for row, text in zip(rows, written, strict=True):
                end = decodings[row].first_stop(text)
                replies[row] = text if end is None else text[:end].rstrip()
                if listener:
                    listener(row, replies[row])
        return replies

    def fits(self, prompt: Prompt) -> bool:
        """Whether a prompt is within the model's limits."""
        return True

    def measure(self, hashes: Iterable[str], images: ImageLoader) -> None:  # noqa: B027
        """Look at the images that `fits` will be asked about, if their size matters to it."""

    def fitted(
        self, episode: Episode, images: ImageLoader, form: Format | None = None
    ) -> tuple[Episode, Prompt]:
        """What the model's limits leave of an episode, and its prompt in the model's format."""
        self.measure(episode.image_hashes(), images)
        return truncate(episode, self.fits, form or self.format)

    def prompt_text(self, prompt: Prompt) -> str:
        """The prompt as the model is given it, with one marker for each image."""
        return prompt.text

    def image_features(self, hashes: Sequence[str], images: ImageLoader) -> np.ndarray | None:
        """One frozen feature vector for each image, if the model has them."""
        return None

    def represent(self, prompts: Sequence[Prompt], images: ImageLoader) -> Representations | None:
        """The pooled hidden states, if the model exposes them."""
        return None

    def generate(
        self,
        prompts: Sequence[Parts],
        *,
        examples: str | Path | Sequence[tuple[Parts | ImageInput, Any]] | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Answer prompts, each a list of strings and images. `Decoding` describes the settings.

        `examples` are (prompt, answer) pairs to show first, or a table or folder to choose from.
        """
        from mmicl.ways import asking, parts

        way = self.way if examples is None else parts.way_with(examples, self.way, self.encoding)
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        decoding = asking.decoding_of(
            self, way, max_new_tokens=max_new_tokens, stop=stop, schema=schema, **sampling
        )
        decoding.refuse_without_effect()
        self.check(decoding)
        bank = ImageBank()
        if way:
            posed = asking.pose_all(self, way, parts.samples_of(prompts, bank), bank, decoding)
            replies = asking.answer_all(self, posed, bank, decoding)
        else:
            replies = self.reply(self.interleave(prompts, bank), bank, [decoding] * len(prompts))
        return [plain(reply) for reply in replies]

    def score(
        self, prompts: Sequence[Parts], candidates: Sequence[Sequence[str]]
    ) -> list[list[float]]:
        """For each prompt, the log-probability of each of its candidate answers."""
        if len(candidates) != len(prompts) or not all(map(_are_texts, candidates)):
            raise UserError("Give one list of candidate answers for each prompt, all strings.")
        bank = ImageBank()
        if not self.way:
            return self.score_prompts(self.interleave(prompts, bank), candidates, bank)
        from mmicl.ways.parts import samples_of

        episodes = self.way.episodes(samples_of(prompts, bank), bank)
        fitted = [self.fitted(episode, bank) for episode in episodes]
        said = [
            render_answers(episode, row, self.format)
            for (episode, _), row in zip(fitted, candidates, strict=True)
        ]
        return self.score_prompts([prompt for _, prompt in fitted], said, bank)

    def classify(
        self, images: Sequence[ImageInput], examples: Sequence[tuple[ImageInput, Label]]
    ) -> list[Label]:
        """Give each image one of the examples' labels, as `mmicl classify` does."""
        from mmicl.classifier.recent import classifier_for

        pairs, bank = _checked_pairs(images, examples), ImageBank()
        hashes = [bank.add(image) for image in images]
        return [answer.label for answer in classifier_for(self, pairs).predict_hashes(hashes, bank)]

    def interleave(self, prompts: Sequence[Parts], bank: ImageBank) -> list[Prompt]:
        """Lists of strings and images as prompts. The images go into `bank`."""
        rendered = []
        for index, parts in enumerate(prompts):
            if not isinstance(parts, list | tuple) or not parts:
                raise UserError("Give a list of prompts, each a list of strings and images.")
            segments: list[Segment] = []
            number = 0
            for part in parts:
                last = segments[-1] if segments else " "
                spaced = isinstance(last, str) and last[-1:].isspace()
                attached = isinstance(part, str) and (part[:1].isspace() or part[:1] in ".,;:?!")
                by_image = self.format.turns and not (
                    isinstance(last, str) and isinstance(part, str)
                )
                segments.append("" if spaced or attached or by_image else " ")
                if isinstance(part, str):
                    segments.append(part)
                elif self.format.turns:
                    segments.append(Image(bank.add(part)))
                else:
                    segments += declare(number, bank.add(part))
                    number += 1
            rendered.append(frame(segments, self.format))
            self.measure(rendered[-1].images, bank)
            if not self.fits(rendered[-1]):
                raise UserError(f"Prompt {index} has more tokens or images than the model takes.")
        return rendered


class ReplyingPredictor(Predictor):
    """A model that takes a `Decoding` itself. It implements `check` and `reply`."""

    @abstractmethod
    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]: ...

    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        replies = self.reply(prompts, images, [Decoding(max_new_tokens)] * len(prompts))
        return [plain(reply) for reply in replies]
