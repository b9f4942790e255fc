"""What the models that run in this process share: a `Writer` makes each of their replies."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial

from mmicl.episodes.replies import Decoding, Listener
from mmicl.io.errors import UserError
from mmicl.models.running.grammar import Constraint, Grammars
from mmicl.models.running.writer import Vocabulary, Writer
from mmicl.predictors.base import ReplyingPredictor


class LocalPredictor(ReplyingPredictor):
    thinks = False
    """Whether its replies start with reasoning."""

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @abstractmethod
    def answer_ids(self, answer: str) -> list[int]:
        """An answer's tokens and the end token, spelt as they are after a prompt."""

    @cached_property
    def follows_schemas(self) -> bool:  # type: ignore[override]
        try:
            return bool(self._grammars)
        except UserError:
            return False

    def check(self, decoding: Decoding) -> None:
        self._constraint(decoding)

    def writer(
        self, row: int, prompt: Sequence[int], decoding: Decoding, listener: Listener | None
    ) -> Writer:
        own = partial(listener, row) if listener else None
        return Writer(prompt, decoding, self.vocabulary, self._constraint(decoding), own)

    def _constraint(self, decoding: Decoding) -> Constraint | None:
        if decoding.schema is None:
            return None
        return self._grammars.constraint(decoding.schema, decoding.max_new_tokens)

    @cached_property
    def _grammars(self) -> Grammars:
        if self.thinks:
            raise UserError("A reply that starts with reasoning is no JSON. Remove model.think.")
        vocabulary = self.vocabulary
        return Grammars(vocabulary.tokenizer, vocabulary.stop_ids, self.answer_ids)
