"""The tab of open answers: each example has a text or JSON of its own."""

import threading
from dataclasses import replace
from typing import Any

from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from mmicl.classifier.predictor import voter
from mmicl.episodes.records import Sample
from mmicl.episodes.schemas import structured
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import thumbnail_uri
from mmicl.io.jsonfiles import parse_json
from mmicl.serve.conversation import Conversation, Turn
from mmicl.serve.playground import forms
from mmicl.serve.service import Service, read_upload, usual_decoding
from mmicl.serve.worker import Question
from mmicl.ways.asking import Posed
from mmicl.ways.examples import ExampleSet
from mmicl.ways.parts import example_pairs
from mmicl.ways.way import make_way

MAX_EXAMPLES = 100


async def answer(service: Service, form: FormData, ended: threading.Event) -> dict[str, Any]:
    """The form has `examples` and their `answers`, `queries`, a `question` and a `limit`."""
    queries = await run_in_threadpool(forms.read_queries, form, bank := ImageBank())
    examples = await run_in_threadpool(_read_examples, form)
    question = forms.read_text(form, "question", "Question").strip()
    model, way = service.predictor, service.predictor.way
    if examples or not way:
        if not examples and not question:
            raise UserError("Add examples with their answers, or write a question.")
        model, way = voter(model), make_way(examples, {"question": question})
    decoding = forms.with_limit(usual_decoding(model, way), form)
    asked = [question] if question and question != way.question else []
    samples = {sample.id: sample for sample in way.examples.samples}
    seen: list[dict[str, Any]] = []

    def what_it_sees(posed: Posed) -> dict[str, Any]:
        return {
            "examples": [_entry(samples[name], bank) for name in posed.examples],
            "prompt": model.prompt_text(posed.prompt) if way.method == "model" else "",
        }

    def prepare() -> list[Question]:
        conversations = (Conversation([Turn("user", [query, *asked])], bank) for query in queries)
        posed = [conversation.pose(model, way, decoding) for conversation in conversations]
        seen.extend(map(what_it_sees, posed))
        return [Question(each, bank, decoding) for each in posed]

    replies = await service.worker.replies(model, prepare, ended)
    pairs = zip(replies, seen, strict=True)
    return {"answers": [forms.written(reply, decoding) | shown for reply, shown in pairs]}


def _entry(sample: Sample, bank: ImageBank) -> dict[str, str]:
    thumbnail = thumbnail_uri(bank(sample.images[0].hash)) if sample.images else ""
    return {"name": sample.id, "thumbnail": thumbnail}


def _read_examples(form: FormData) -> ExampleSet:
    files, texts = form.getlist("examples"), form.getlist("answers")
    if not len(files) == len(texts) <= MAX_EXAMPLES:
        raise UserError(f"Examples: give at most {MAX_EXAMPLES}, each with one answer.")
    if not files:
        return ExampleSet()
    uploads = [read_upload(file, "Examples", ImageBank()) for file in files]
    names = [f"{number}. {upload.name}" for number, upload in enumerate(uploads, 1)]
    answers = [
        _read_answer(text, f"Example {name}") for text, name in zip(texts, names, strict=True)
    ]
    for name, other in zip(names, answers, strict=True):
        if type(other) is not type(answers[0]):
            raise UserError(
                f"Example {name}: its answer is of another kind than the first. Make all of them "
                "text, all JSON objects, or all JSON lists."
            )
    examples = example_pairs([(u.data, each) for u, each in zip(uploads, answers, strict=True)])
    named = [replace(s, id=name) for s, name in zip(examples.samples, names, strict=True)]
    return replace(examples, samples=named)


def _read_answer(given: object, field: str) -> Any:
    """What starts with a brace must be JSON. Text may start with a bracket, as `[illegible]`."""
    if not (text := forms.check_text(given, field).strip()):
        raise UserError(f"{field}: it has no answer.")
    if text.startswith("{"):
        return parse_json(text, f"{field}: its answer", numbers_as_text=True)
    listed = structured(text)
    return text if listed is None else listed
