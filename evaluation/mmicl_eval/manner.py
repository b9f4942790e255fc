"""How questions are put to a model. An `Asker` needs this part of a benchmark, and no other."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from mmicl.config import Section
from mmicl.episodes.formats import FLAT, Format
from mmicl.episodes.records import Sample
from mmicl.errors import UserError
from mmicl_eval.metrics.parsing import LETTERS
from mmicl_eval.questions import DONT_KNOW, Question


class Manner(Section):
    scored_only: ClassVar[bool] = False
    """Whether it needs probabilities, so that a reply will not do."""

    answer_by: Literal["auto", "scoring", "generation"] = "auto"
    """`auto` scores whole candidates where there are some, and otherwise generates. A benchmark
    whose rule needs probabilities always scores."""
    max_new_tokens: int = Field(16, ge=1)
    """The longest reply. With `model.think`, the default is 2,048."""
    letters: bool = False
    """Where a prompt lists options, call them A, B, C, and ask for the letter. The `chat` format
    does unless this is set to false."""
    calibrate: bool = False
    """Subtract the scores that a grey image and the question "N/A" get."""
    abstain: bool = False
    """Offer "I don't know", and report coverage against accuracy."""
    declarations: bool = True
    """Off, images have no name and no proxy."""
    answers: Path | None = None
    """Where answers are saved as they come. Runs that share it ask nothing twice."""
    ranks: int = Field(1, ge=1)
    """Processes that share the run. The last to finish writes the results."""
    rank: int = Field(0, ge=0)
    """Which of them this is, from 0."""

    def parts(self, question: Question) -> list[Question]:
        """What the model is asked for one item. Audits change an item before this."""
        return [question]

    def asked(self, questions: Sequence[Question]) -> list[Question]:
        """Every part of every item, worded as the settings say. Predictions record these."""
        return [self.put_to(FLAT, part) for part in self.all_parts(questions)]

    def all_parts(self, questions: Sequence[Question]) -> list[Question]:
        return [replace(part, draw=q.draw) for q in questions for part in self.parts(q)]

    def put_to(self, form: Format, part: Question) -> Question:
        """One part in a model's own wording, where it has one and the user asked for no other."""
        episode, given = part.episode, self.model_fields_set
        unlettered = "letters" in given and not self.letters and episode.query.options
        if "template" in given or unlettered or not form.rewords(episode):
            return self._framed(self._with_letters(part))
        said = form.say(episode, part.candidates)
        return self._framed(replace(part, episode=form.word(episode), candidates=said))

    def _with_letters(self, question: Question) -> Question:
        episode = question.episode
        if not self.letters or not (options := episode.query.options):
            return question
        text = episode.template.text.replace(" {options}", "\nAnswer with the option's letter.")
        episode = replace(
            episode,
            query=_lettered(episode.query),
            demonstrations=tuple(map(_lettered, episode.demonstrations)),
            template=replace(episode.template, text=text),
        )
        return replace(question, episode=episode, candidates=tuple(LETTERS[: len(options)]))

    def _framed(self, question: Question) -> Question:
        template, candidates = question.episode.template, question.candidates
        if self.abstain:
            template = replace(template, text=f'If unsure, say "{DONT_KNOW}". {template.text}')
            candidates += (DONT_KNOW,) * bool(candidates)
        episode = replace(question.episode, template=template, declarations=self.declarations)
        return replace(question, episode=episode, candidates=candidates)


def _lettered(sample: Sample) -> Sample:
    if len(sample.options) > len(LETTERS):
        raise UserError(f"'{sample.id}' has more options than there are letters.")
    pairs = list(zip(LETTERS, sample.options, strict=False))
    question = "\n".join([sample.question, *(f"{letter}. {text}" for letter, text in pairs)])
    answers = tuple(letter for letter, text in pairs if text in sample.answers)
    return replace(
        sample, question=question.lstrip(), options=(), answers=answers or sample.answers
    )
