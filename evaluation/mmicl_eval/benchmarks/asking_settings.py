"""How questions are put to a model. An `Asker` needs this part of a benchmark, and no other."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from mmicl.episodes.formats import FLAT, Format, option_names
from mmicl.episodes.records import Sample
from mmicl.io.config import Section
from mmicl_eval.metrics.questions import DONT_KNOW, Question


class AskingSettings(Section):
    scored_only: ClassVar[bool] = False
    """Whether it needs probabilities, so that a reply will not do."""

    answer_by: Literal["auto", "scoring", "generation"] = "auto"
    """`auto` scores whole candidates where there are some, and otherwise generates. A benchmark
    whose rule needs probabilities always scores."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The longest reply. One that is cut there counts as no answer. Default: twice the room of
    the longest true answer, and at least 1,024, or 2,048 with `model.think`."""
    constrain: bool = True
    """Hold a reply to the schema of the JSON answers, where the model can be held. Its default
    limit is then the room of the longest true answer."""
    letters: bool | None = None
    """Where a prompt lists options, call them A, B, C, and ask for the letter. Default: on in the
    `chat` format's own wording, and otherwise off."""
    calibrate: bool = False
    """Subtract the scores that a grey image and the question "N/A" get."""
    abstain: bool = False
    """Offer "I don't know", and report coverage against accuracy."""
    declarations: bool = True
    """Off, images have no name and no proxy."""
    answers: Path | None = None
    """Where answers are saved as they come. Runs that share it ask nothing twice."""
    ranks: int | None = Field(None, ge=1)
    """Copies of the model that share the questions, each in a process. Default: one for each
    visible GPU."""
    rank: int | None = Field(None, ge=0)
    """Where you start the `ranks` processes yourself, which of them this is, from 0. The last to
    finish writes the results."""

    @model_validator(mode="after")
    def _rank_is_one_of_ranks(self) -> Self:
        if self.rank is not None and self.rank >= (self.ranks or 0):
            raise ValueError(f"rank={self.rank} needs ranks={self.rank + 1} or more.")
        return self

    @property
    def share(self) -> tuple[int, int]:
        """This process's number, and how many the user has started."""
        return (0, 1) if self.rank is None else (self.rank, self.ranks or 1)

    def parts(self, question: Question) -> list[Question]:
        """What the model is asked for one item. Audits change an item before this."""
        return [question]

    def asked(self, questions: Sequence[Question]) -> list[Question]:
        """Every part of every item, worded as the settings say. Predictions record these."""
        return [self.worded_for(FLAT, part) for part in self.all_parts(questions)]

    def all_parts(self, questions: Sequence[Question]) -> list[Question]:
        return [replace(part, draw=q.draw) for q in questions for part in self.parts(q)]

    def worded_for(self, form: Format, part: Question) -> Question:
        """One part in a model's own wording, where it has one and the user asked for no other."""
        episode = part.episode
        unlettered = self.letters is False and episode.query.options
        if unlettered or not form.rewords(episode):
            return self._framed(self._with_letters(part))
        said = form.say(episode, part.candidates)
        return self._framed(replace(part, episode=form.word(episode), candidates=said))

    def _with_letters(self, question: Question) -> Question:
        episode = question.episode
        if not self.letters or not (options := episode.query.options):
            return question
        text = episode.template.text.replace(" {options}", "\nAnswer with the option's letter.")
        text = text.replace("{options}", "")  # They are now a part of the question.
        episode = replace(
            episode,
            query=_lettered(episode.query),
            demonstrations=tuple(map(_lettered, episode.demonstrations)),
            template=replace(episode.template, text=text),
        )
        letters = tuple(option_names(question.episode.query))
        return replace(question, episode=episode, candidates=letters, options=options)

    def _framed(self, question: Question) -> Question:
        template, candidates = question.episode.template, question.candidates
        if self.abstain:
            template = replace(template, text=f'If unsure, say "{DONT_KNOW}". {template.text}')
            if candidates:
                candidates = (*candidates, DONT_KNOW)
        episode = replace(question.episode, template=template, declarations=self.declarations)
        return replace(question, episode=episode, candidates=candidates)


def _lettered(sample: Sample) -> Sample:
    pairs = list(zip(option_names(sample), sample.options, strict=True))
    question = "\n".join([sample.question, *(f"{letter}. {text}" for letter, text in pairs)])
    answers = tuple(letter for letter, text in pairs if text in sample.answers)
    return replace(
        sample, question=question.lstrip(), options=(), answers=answers or sample.answers
    )
