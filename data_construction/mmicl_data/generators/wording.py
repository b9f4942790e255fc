"""What the generated tasks share: their records, and wordings that training never sees."""

import random
from collections.abc import Sequence
from typing import Any

from mmicl.episodes.records import mention
from mmicl.io.config import PRESETS, read_yaml

Record = dict[str, Any]
YES_NO = ("yes", "no")


class Asking:
    """Makes the rows of one split's tables."""

    def __init__(self, split: str, rng: random.Random) -> None:
        self.split, self.rng = split, rng
        self._wordings = read_yaml(PRESETS / "tasks.yaml")

    def words(self, task: str, **fields: str) -> str:
        text: str = self.rng.choice(self._wordings[task][self.split])
        for name, value in fields.items():
            text = text.replace(f"[{name}]", value)
        return text

    def row(
        self, images: Sequence[str], question: str, answer: str, options: Sequence[str]
    ) -> Record:
        """Held-out rows list their options, to be scored. Training only has to give the answer."""
        record: Record = {f"image_{place}": path for place, path in enumerate(images)}
        record |= {"question": question, "answer": answer}
        return record if self.split == "train" else record | {"options": list(options)}

    def pick(self, right: str, others: Sequence[str], question: str) -> Record:
        """The answer is one of the images, at a random place."""
        images = self.rng.sample([right, *others], 1 + len(others))
        names = [mention(place) for place in range(len(images))]
        return self.row(images, question, names[images.index(right)], names)

    def yes_no(self, images: Sequence[str], question: str, holds: bool) -> Record:
        return self.row(images, question, YES_NO[not holds], YES_NO)

    def count(self, fewest: int, most: int) -> int:
        """How many images to choose among: always the most in a test."""
        return self.rng.randint(fewest, most) if self.split == "train" else most
