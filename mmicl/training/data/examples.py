"""An episode as the tokens that training shows. Nothing of an answer is ever cut."""

from dataclasses import dataclass

from mmicl.episodes.kinds import OPEN_TASKS
from mmicl.episodes.prompt import Prompt, render, render_answers, truncate
from mmicl.episodes.records import Episode
from mmicl.io.errors import UserError, shorten
from mmicl.models.config import LossOn
from mmicl.models.tokens import ImageLayout, PromptTokenizer
from mmicl.training.data.respelling import respelt


class TooLong(UserError):
    """An episode that is over the model's limits."""


class Unspellable(UserError):
    """An answer with characters that the model's tokenizer lacks."""


@dataclass(frozen=True)
class Example:
    episode: Episode
    """Without the demonstrations that did not fit."""
    dropped_demonstrations: int
    prompt: Prompt
    ids: list[int]
    answers: list[list[int]]
    """The target first; in validation, then its rivals."""
    supervised: list[int]
    """The places in `ids` that carry loss too."""
    keys: list[str]
    layouts: list[ImageLayout]

    @property
    def tokens(self) -> int:
        """How many the model reads. An answer's end token is only predicted."""
        return len(self.ids) + sum(len(answer) - 1 for answer in self.answers)

    @property
    def target_tokens(self) -> int:
        return len(self.answers[0]) + len(self.supervised)


@dataclass(frozen=True)
class ExampleMaker:
    tokens: PromptTokenizer
    loss_on: LossOn = "last"
    keep_demonstrations: bool = False
    respell: float = 0
    rivals: bool = False
    """Whether to add the wrong answers, as validation does."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", self.tokens.for_training(self.loss_on))

    def __call__(self, episode: Episode) -> Example:
        """One that training may show. The images' sizes must have been measured."""
        example, name = self.unchecked(episode), episode.query.id
        if example.dropped_demonstrations and self.keep_demonstrations:
            raise TooLong(f"The episode of '{name}' does not fit whole.")
        if not example.prompt.target.strip():
            raise UserError(f"The query '{name}' has no answer to learn.")
        self._check_answers(name, example.prompt, example.answers[0])
        return example

    def unchecked(self, episode: Episode) -> Example:
        tokens, form = self.tokens, self.tokens.config.prompt_format
        whole = render(episode, form)  # What the template refuses is no matter of length.
        tokens.prompt_ids(whole), tokens.target_ids(whole.target)
        try:
            fitted, prompt = truncate(episode, self._fits, form)
        except UserError as error:
            raise TooLong(str(error)) from None
        spellings: list[str] = []
        if other := respelt(fitted, self.respell):
            reworded = render(other.episode, form)
            if self._fits(reworded):
                fitted, prompt, spellings = other.episode, reworded, other.spellings
        rivals = render_answers(fitted, _rivals(episode), form) if self.rivals else []
        # Nothing tells a new spelling before a demonstration has shown it.
        earlier = (
            [] if self.rivals else tokens.answer_places(prompt, self._loss_on(episode), spellings)
        )
        return Example(
            episode=fitted,
            dropped_demonstrations=len(episode.demonstrations) - len(fitted.demonstrations),
            prompt=prompt,
            ids=tokens.prompt_ids(prompt),
            answers=[tokens.target_ids(text) for text in (prompt.target, *rivals)],
            supervised=earlier,
            keys=tokens.feature_keys(prompt),
            layouts=tokens.layouts(prompt),
        )

    def _loss_on(self, episode: Episode) -> LossOn:
        """An earlier answer carries loss only if what stands before it tells the answer's form.

        A made-up label is told by its first use, and an open answer's form by any other answer.
        """
        if self.loss_on == "later" and episode.labels:
            return "repeated"
        if self.loss_on == "repeated" and episode.query.task in OPEN_TASKS:
            return "later"
        return self.loss_on

    def _fits(self, prompt: Prompt) -> bool:
        """The answer needs room in the context too."""
        tokens = self.tokens
        if not tokens.fits(prompt):
            return False
        if not tokens.context:
            return True
        length = len(tokens.prompt_ids(prompt)) + len(tokens.target_ids(prompt.target)) - 1
        return length <= tokens.context

    def _check_answers(self, name: str, prompt: Prompt, ids: list[int]) -> None:
        limit = self.tokens.config.max_target_tokens
        if limit and len(ids) > limit:
            raise TooLong(
                f"The answer of '{name}' takes {len(ids):,} tokens, and model.max_target_tokens "
                f"is {limit:,}."
            )
        turns = prompt.messages() if self.loss_on != "last" else []
        earlier = (part for role, parts in turns if role == "assistant" for part in parts)
        for answer in (prompt.target, *(part for part in earlier if isinstance(part, str))):
            if missing := self.tokens.unspellable(answer):
                raise Unspellable(
                    f"In the episode of '{name}', it lacks {shorten(missing)} of {shorten(answer)}."
                )


def _rivals(episode: Episode) -> list[str]:
    """The wrong answers of an episode that has a choice: other options, or other classes."""
    query, shown = episode.query, [sample.answers[0] for sample in episode.demonstrations]
    choices = {"classification": shown, "statement": ["yes", "no"]}.get(query.task, query.options)
    return [answer for answer in dict.fromkeys(choices) if answer not in query.answers]
