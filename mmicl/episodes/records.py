"""The records that travel from building to training, evaluation and audits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from mmicl.episodes.kinds import Kind, builtin_kinds
from mmicl.outputs import migrations

Box = tuple[int, int, int, int]
Links = Literal["none", "names", "placed"]
Speaker = Literal["system", "user", "assistant"]

# `{image_1}` refers to a sample's second image; `{{image_1}}` is that text itself.
_MENTION = re.compile(r"\{(\{+image_[0-9]{1,6}\}+)\}|\{image_([0-9]{1,6})\}")
_MENTION_LIKE = re.compile(r"\{+image_[0-9]{1,6}\}+")


def mention(index: int) -> str:
    """How a linked text refers to the sample's image of that index."""
    return f"{{image_{index}}}"


def escape_mentions(text: str) -> str:
    """Make text safe to put in a linked sample: nothing in it will refer to an image."""
    return _MENTION_LIKE.sub(lambda match: "{" + match[0] + "}", text)


def split_mentions(text: str) -> Iterator[str | int]:
    """A linked text as plain pieces and image indices."""
    position = 0
    for match in _MENTION.finditer(text):
        yield text[position : match.start()]
        yield match[1] or int(match[2])
        position = match.end()
    yield text[position:]


@dataclass(frozen=True, slots=True)
class ImageRef:
    """An image by the SHA-256 of its stored bytes. A crop or frame also names its parent file."""

    hash: str
    parent: str = ""
    box: Box | None = None
    frame: int | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """One message of a conversation."""

    role: Speaker
    text: str


@dataclass(frozen=True, slots=True)
class Sample:
    """One annotated item. The first answer is the training target; any of them is right.

    `links` says what `{image_1}` means in the texts: nothing (`none`), that image's name
    (`names`), or, in the question, the place where its proxy and slots stand (`placed`).

    A conversation has `turns`, up to its answer, and the same as flat text in `question`. An image
    stands where a user's turn first mentions it, or else at the start of the first user's turn.
    """

    id: str
    task: str = "vqa"
    images: tuple[ImageRef, ...] = ()
    question: str = ""
    answers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    category: str = ""
    group: str = ""
    links: Links = "none"
    turns: tuple[Turn, ...] = ()

    def pieces(self, text: str) -> list[str | int]:
        """One of this sample's texts as plain pieces and indices into `images`."""
        return [text] if self.links == "none" else list(split_mentions(text))

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "id": self.id,
            "task": self.task,
            "images": [image.hash for image in self.images],
            "question": self.question,
            "answers": self.answers,
        }
        optional = {"options": self.options, "category": self.category, "group": self.group}
        record.update({key: value for key, value in optional.items() if value})
        if self.links != "none":
            record["links"] = self.links
        if self.turns:
            record["turns"] = [[turn.role, turn.text] for turn in self.turns]
        if any(image.parent for image in self.images):
            record["origins"] = [[image.parent, image.box, image.frame] for image in self.images]
        return record

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Sample":
        origins = record.get("origins") or [("", None, None)] * len(record["images"])
        return cls(
            id=record["id"],
            task=record["task"],
            images=tuple(
                ImageRef(digest, parent, box and tuple(box), frame)
                for digest, (parent, box, frame) in zip(record["images"], origins, strict=True)
            ),
            question=record["question"],
            answers=tuple(record["answers"]),
            options=tuple(record.get("options", ())),
            category=record.get("category", ""),
            group=record.get("group", ""),
            links=record.get("links", "none"),
            turns=tuple(Turn(*turn) for turn in record.get("turns", ())),
        )


@dataclass(frozen=True, slots=True)
class Template:
    """How one example is worded, and the punctuation after its images and after its answer."""

    text: str
    after_image: str = "."
    after_answer: str = ""
    kind: Kind | None = field(default=None, compare=False)
    """What it asks for. A chat model is asked that in its own words. A user's template has none."""

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Template":
        return cls(**migrations.template(record, builtin_kinds()))


@dataclass(frozen=True, slots=True)
class Episode:
    """Demonstrations and a query, kept as structure until `prompt.render` words them.

    `labels` maps an answer to the word shown in its place. `instruction` comes before the first
    demonstration.
    """

    query: Sample
    demonstrations: tuple[Sample, ...]
    template: Template
    labels: dict[str, str] | None = None
    declarations: bool = True
    source: str = ""
    instruction: str = ""
    fixed: bool = field(default=False, compare=False)
    """Whether the source names the demonstrations, so that the answer may need any of them."""
    schema: dict[str, Any] | None = None
    """The JSON Schema of its answer, where that is an object or a list."""

    def image_hashes(self) -> Iterator[str]:
        """The hash of every image of the demonstrations, and then of the query."""
        return (i.hash for sample in (*self.demonstrations, self.query) for i in sample.images)

    def shown(self, answer: str) -> str:
        return self.labels.get(answer, answer) if self.labels else answer

    def to_dict(self) -> dict[str, Any]:
        template = self.template
        optional = {"instruction": self.instruction, "fixed": self.fixed, "schema": self.schema}
        return {
            "query": self.query.to_dict(),
            "demonstrations": [sample.to_dict() for sample in self.demonstrations],
            "template": {
                "text": template.text,
                "after_image": template.after_image,
                "after_answer": template.after_answer,
                "kind": template.kind,
            },
            "labels": self.labels,
            "declarations": self.declarations,
            "source": self.source,
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Episode":
        return cls(
            query=Sample.from_dict(record["query"]),
            demonstrations=tuple(map(Sample.from_dict, record["demonstrations"])),
            template=Template.from_dict(record["template"]),
            labels=record["labels"],
            declarations=record["declarations"],
            source=record["source"],
            instruction=record.get("instruction", ""),
            fixed=record.get("fixed", False),
            schema=record.get("schema"),
        )
