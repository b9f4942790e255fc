"""What the tabs have in common: fields of their forms, and parts of their answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from starlette.datastructures import FormData

from mmicl.episodes.replies import CutReply, Decoding
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.serve.chat_request import MAX_REPLY_TOKENS
from mmicl.serve.service import Upload, read_upload

MAX_QUERIES, MAX_CHARACTERS = 50, 10_000


def read_text(form: FormData, key: str, field: str) -> str:
    return check_text(form.get(key, ""), field)


def check_text(text: object, field: str) -> str:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise UserError(f"{field}: it must be a text of at most {MAX_CHARACTERS:,} characters.")
    return text.replace("\r\n", "\n")


def read_queries(form: FormData, bank: ImageBank) -> list[Upload]:
    if not 0 < len(files := form.getlist("queries")) <= MAX_QUERIES:
        raise UserError(f"Queries: add from 1 to {MAX_QUERIES} images.")
    return [read_upload(file, "Queries", bank) for file in files]


def with_limit(usual: Decoding, form: FormData) -> Decoding:
    field = "Most tokens in a reply"
    if not (limit := read_text(form, "limit", field)):
        return usual
    if not (limit.isdecimal() and len(limit) < 10 and 0 < int(limit) <= MAX_REPLY_TOKENS):
        raise UserError(f"{field}: give a whole number from 1 to {MAX_REPLY_TOKENS:,}.")
    return replace(usual, max_new_tokens=int(limit))


def written(reply: str, decoding: Decoding) -> dict[str, Any]:
    is_cut = isinstance(reply, CutReply)
    return {"text": reply, "cut_at": decoding.max_new_tokens if is_cut else None}


def bars(shares: Mapping[Any, float]) -> list[tuple[str, float]]:
    return sorted(((str(key), share) for key, share in shares.items()), key=lambda bar: -bar[1])
