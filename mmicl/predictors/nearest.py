"""Answering with no model at all: the nearest example's answer."""

from collections.abc import Sequence

from mmicl.episodes.formats import TURNS
from mmicl.episodes.prompt import Prompt
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.predictors.base import Predictor


class NearestExample(Predictor):
    """It repeats the answer of a prompt's last demonstration, where retrieval puts the nearest."""

    fingerprint = "nearest-example-1"
    format = TURNS
    scores_any_text = False

    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        return [_last_answer(prompt) for prompt in prompts]

    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        raise UserError("The nearest example gives an answer, and no probabilities.")


def _last_answer(prompt: Prompt) -> str:
    answers = [parts for role, parts in prompt.messages() if role == "assistant"]
    return "".join(part for part in answers[-1] if isinstance(part, str)) if answers else ""
