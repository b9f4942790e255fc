"""What is asked of a model, and the record of what it answered."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from mmicl.episodes.prompt import Prompt, render, render_answers
from mmicl.episodes.records import Episode
from mmicl.episodes.replies import unwrapped
from mmicl.episodes.schemas import Structured, canonical, json_in, json_type
from mmicl.io.files import to_json_lines
from mmicl.predictors.base import probabilities
from mmicl_eval.metrics.choosing import LETTERS, find_choice, lettered_options
from mmicl_eval.metrics.replies import without_reasoning

FORMAT = "mmicl-prediction"
VERSION = 2
DONT_KNOW = "I don't know"


@dataclass(frozen=True)
class Question:
    """An episode, and the answers among which the model chooses, if there are any."""

    episode: Episode
    candidates: tuple[str, ...] = ()
    part: str = ""
    """Tells apart the questions that make up one item, such as a caption with each image."""
    repeat: int = 0
    """Which seed drew the demonstrations."""
    draw: str = ""
    """The same for all the questions that share one draw of demonstrations, if some do."""
    options: tuple[str, ...] = ()
    """The texts that the candidates stand for, if they are letters."""


@dataclass(frozen=True)
class Trial:
    """The questions of one setting, such as 4 shots."""

    name: str
    setting: dict[str, Any]
    questions: list[Question]


@dataclass(frozen=True)
class Prediction:
    """One line of a predictions file: all that is needed to score it, and to repeat it."""

    id: str
    truths: list[str]
    reply: str | None = None
    candidates: list[str] = field(default_factory=list)
    scores: list[float] | None = None
    part: str = ""
    repeat: int = 0
    category: str = ""
    group: str = ""
    question: str = ""
    prompt: str = ""
    images: list[str] = field(default_factory=list)
    query_images: int = 0
    demonstrations: list[str] = field(default_factory=list)
    dropped_demonstrations: int = 0
    draw: str = ""
    worded: list[str] = field(default_factory=list)
    """The candidates as the model was to say them, such as by letter, where that differs."""
    labels: list[str] = field(default_factory=list)
    """What the candidates stand for, if they are made-up words."""
    options: list[str] = field(default_factory=list)
    """The texts that the candidates, or else the truths, stand for, if they are letters."""
    cut: bool = False
    """Whether the reply reached its limit of tokens. It then gives no answer, unless as JSON."""
    task: str = ""
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    """These two are known of a written reply, if the model counts them."""

    @classmethod
    def blank(
        cls, question: Question, fitted: tuple[Episode, Prompt] | None = None
    ) -> "Prediction":
        """A question's record before its answer. `fitted` is what `truncate` left of it."""
        episode, prompt = fitted or (question.episode, render(question.episode))
        query = episode.query
        # A user's own question may list lettered options.
        letters = question.candidates or query.answers
        options = question.options or lettered_options(query.question, letters)
        return cls(
            id=query.id,
            truths=render_answers(episode, query.answers),
            candidates=render_answers(episode, question.candidates),
            labels=list(question.candidates) if episode.labels else [],
            options=render_answers(episode, options),
            task=query.task,
            part=question.part,
            repeat=question.repeat,
            draw=question.draw,
            category=query.category,
            group=query.group or " ".join(image.hash for image in query.images) or query.id,
            question=query.question,
            prompt=prompt.text,
            images=prompt.images,
            query_images=len(query.images),
            demonstrations=[sample.id for sample in episode.demonstrations],
            dropped_demonstrations=len(question.episode.demonstrations)
            - len(episode.demonstrations),
        )

    @property
    def said(self) -> str:
        """The reply without its reasoning and wrapping, if it is whole."""
        return "" if self.cut else unwrapped(without_reasoning(self.reply or ""))

    @cached_property
    def json_type(self) -> type | None:
        return None if self.candidates else json_type(self.task, self.truths)

    @cached_property
    def parsed(self) -> Structured | None:
        """The reply's JSON. One that was held to a schema has some even if it was cut."""
        reply = self.reply or ""
        if not self.json_type:
            return None
        is_bare = reply.lstrip().startswith(("{", "["))
        return json_in(reply if is_bare else without_reasoning(reply), self.json_type)

    @cached_property
    def answer(self) -> str | None:
        """What was said, or the candidate that it names, or the best scored. A tie is none."""
        if self.parsed is not None:
            return canonical(self.parsed)
        if self.cut:
            return None
        if self.task == "long_text" and self.scores is None:  # Quotes and fences may be its own.
            return without_reasoning(self.reply or "").strip() or None
        if self.scores is None and self.worded:
            said = find_choice(
                (self.reply or "").strip(), self.worded, self.options or self.candidates
            )
            return said and self.candidates[self.worded.index(said)]
        if self.scores is None and self.candidates:
            return find_choice((self.reply or "").strip(), self.candidates, self.options)
        if self.scores is None and self.options:
            letters = LETTERS[: len(self.options)]
            return find_choice(self.said, [*letters], self.options) or self.said or None
        if self.scores is None:
            return self.said or None
        best = max(self.scores)
        tied = {text for text, x in zip(self.candidates, self.scores, strict=True) if x == best}
        return tied.pop() if len(tied) == 1 else None

    @property
    def abstains(self) -> bool:
        return (self.answer or "").lower().replace("’", "'").startswith(DONT_KNOW.lower())

    @property
    def probability_of_yes(self) -> float:
        if self.scores is None:
            return {"yes": 1.0, "no": 0.0}.get(self.answer or "", 0.5)
        return probabilities(self.scores)[self.candidates.index("yes")]

    @property
    def margin_of_yes(self) -> float:
        """Orders as the probability does, without rounding near-certain ones to a tie."""
        if self.scores is None:
            return self.probability_of_yes - 0.5
        return self.scores[self.candidates.index("yes")] - self.scores[self.candidates.index("no")]


Item = Sequence[Prediction]
"""The parts of one scored unit. Most have one."""


def as_items(predictions: Iterable[Prediction]) -> list[list[Prediction]]:
    items: dict[tuple[int, str], list[Prediction]] = {}
    for prediction in predictions:
        items.setdefault((prediction.repeat, prediction.id), []).append(prediction)
    return list(items.values())


def prediction_lines(benchmark: str, predictions: Sequence[Prediction]) -> bytes:
    """Each line says how many there are, so that a partial file cannot pass for a whole one."""
    head = {"format": FORMAT, "version": VERSION, "benchmark": benchmark, "of": len(predictions)}
    return to_json_lines(asdict(prediction) | head for prediction in predictions)
