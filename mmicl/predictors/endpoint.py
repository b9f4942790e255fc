"""A model behind an OpenAI-compatible chat endpoint, such as vLLM's."""

import base64
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import Field

from mmicl.episodes.formats import Format, Wording, family_wording
from mmicl.episodes.prompt import Image, Prompt
from mmicl.episodes.replies import CutReply, Decoding, Listener, Reply, TokenChoice, Usage
from mmicl.io.config import Section
from mmicl.io.errors import UserError, note
from mmicl.io.files import fingerprint
from mmicl.io.images.decoding import ImageLoader, encode_image
from mmicl.predictors.base import ReplyingPredictor

Read = TypeVar("Read")

KEY_VARIABLE = "MMICL_API_KEY"
UNSEEN = -100.0
"""The score of a candidate that is not among the 20 likeliest first tokens."""
_DECIDING = {"max_images", "format", "wording", "system", "instruction"}
"""The settings that decide what is asked."""
_REFUSED = {
    "max_tokens": "asking with max_completion_tokens",
    "temperature": "its answers are sampled, and may differ between runs",
}
"""The fields that reasoning models refuse, and what follows from leaving each out."""
_SECONDS_BETWEEN_TICKS = 0.2


class CannotScore(UserError):
    """The server cannot weigh these candidates, though it may well write a reply."""


class EndpointConfig(Section):
    name: str | None = None
    """The model to ask for. Default: the only one that the server lists."""
    concurrency: int = Field(8, ge=1, le=256)
    """Requests under way at once."""
    requests_per_minute: float | None = Field(None, gt=0)
    """Default: no limit."""
    retries: int = Field(5, ge=0)
    """After a timeout, a broken connection, status 429 or 5xx, or an empty reply.
    The wait is what the server asks for, or else doubles from half a second."""
    timeout: float = Field(120, gt=0)
    """Seconds to wait for one reply."""
    max_images: int = Field(64, ge=1)
    """Limit on a prompt's images. Demonstrations are dropped to meet it."""
    format: Literal["mic", "chat"] = "chat"
    """`chat` is turns, in the usual wording. `mic` is flat text with image declarations."""
    wording: Wording = {}
    """In the `chat` format: changes to the usual phrases, by the kind of question."""
    system: str = ""
    """The system text of every prompt."""
    instruction: str = ""
    """Text before every prompt's first demonstration."""


def chat_messages(prompt: Prompt, address: Callable[[str], str]) -> list[dict[str, Any]]:
    """A prompt as a request's `messages`. `address` gives the URL of an image by its hash."""

    def part(segment: str | Image) -> dict[str, Any]:
        if isinstance(segment, Image):
            return {"type": "image_url", "image_url": {"url": address(segment.hash)}}
        return {"type": "text", "text": segment}

    return [
        {"role": role, "content": [*map(part, parts)] if role == "user" else Prompt(parts).words}
        for role, parts in prompt.messages()
    ]


def chat_settings(decoding: Decoding) -> dict[str, Any]:
    """A decoding as a request's fields. Those at their defaults are left out."""
    held_to = {"type": "json_schema", "json_schema": {"name": "answer", "schema": decoding.schema}}
    fields = {
        "max_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": None if decoding.top_p == 1 else decoding.top_p,
        "top_k": decoding.top_k,
        "seed": decoding.seed,
        "stop": list(decoding.stop) or None,
        "response_format": None if decoding.schema is None else held_to,
        "logprobs": None if decoding.logprobs is None else True,
        "top_logprobs": decoding.logprobs,
    }
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class _Completion:
    """What we read of a server's reply. A server may leave out any part."""

    text: str = ""
    finish_reason: object = None
    logprobs: list[TokenChoice] | None = None
    usage: Usage | None = None

    @classmethod
    def read(cls, record: Any) -> "_Completion":
        choice: Any = next(iter(record.get("choices") or ()), {})
        content = (choice.get("message") or {}).get("content")
        usage = record.get("usage") or {}
        counts: tuple[Any, Any] = usage.get("prompt_tokens"), usage.get("completion_tokens")
        return cls(
            content.strip() if isinstance(content, str) else "",
            choice.get("finish_reason"),
            [*map(_token, (choice.get("logprobs") or {}).get("content") or ())] or None,
            Usage(*counts) if all(isinstance(count, int) for count in counts) else None,
        )

    @property
    def ran_out(self) -> bool:
        return self.finish_reason == "length"

    @property
    def reply(self) -> Reply:
        is_cut = self.finish_reason in ("length", "content_filter")
        return (CutReply if is_cut else Reply)(self.text, self.usage, self.logprobs)


def _token(entry: Any) -> TokenChoice:
    def pair(token: Any) -> tuple[str, float]:
        return str(token.get("token", "")), float(token.get("logprob", UNSEEN))

    return TokenChoice(*pair(entry), [*map(pair, entry.get("top_logprobs") or ())])


class EndpointPredictor(ReplyingPredictor):
    scores_any_text = False
    follows_schemas = True
    more_fields: Mapping[str, Any] = {}
    """Sent with each request, unless the server refuses them by name."""

    def __init__(self, url: str, config: EndpointConfig) -> None:
        self._url, self._config = url.rstrip("/"), config
        self._server = _Server(self._url, config)
        self._refused: set[str] = set()
        self._lock = threading.Lock()
        self._name = config.name or self._only_model()
        turns = config.format == "chat"
        if config.wording and not turns:
            raise UserError("model.wording has no effect with model.format=mic. Leave out one.")
        self.settings = config.model_dump(mode="json", include=_DECIDING) | {"name": self._name}
        wording = family_wording() | config.wording if turns else {}
        self.format = Format(turns, wording, config.system, config.instruction)
        own = config.model_dump(include={"wording", "system", "instruction"}, exclude_defaults=True)
        asking = [turns, own] if turns or own else []
        self.fingerprint = fingerprint([self._url, self._name, *asking])

    def served_models(self) -> list[str]:
        """The names that the server lists now. Some servers answer to any other name too."""
        return self._server.models()

    def _only_model(self) -> str:
        if len(names := self.served_models()) != 1:
            raise UserError(f"{self._url} serves {names[:10]}. Choose one with model.name=…")
        return names[0]

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.images) <= self._config.max_images

    def check(self, decoding: Decoding) -> None:
        """Only the server knows what it can follow."""

    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        """Each reply is heard whole, and has the server's counts of tokens if it gave them."""
        completions = self._ask_all(prompts, images, [*map(chat_settings, decodings)], listener)
        empty = []
        for row, completion in completions.items():
            if completion.ran_out and not completion.text:
                raise UserError(
                    f"{self._url} gave an empty reply: its {decodings[row].max_new_tokens} tokens "
                    "ran out before the answer. A model that reasons first needs more, such as "
                    "max_new_tokens=4096."
                )
            empty.append(not completion.text and not decodings[row].stop)
        self._name_failures(empty, "an empty reply")
        rows = range(len(prompts))
        return [completions[row].reply if row in completions else CutReply() for row in rows]

    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        """Score by the first token's probabilities, which is all that such servers tell."""
        if not all(text.isalnum() and len(text) < 6 for row in candidates for text in row):
            raise CannotScore("An endpoint scores only short words. Use answer_by=generation.")
        fields = chat_settings(Decoding(max_new_tokens=1, logprobs=20))
        completions = self._ask_all(prompts, images, [fields] * len(prompts))
        scores = [self._scores(completions[row], own) for row, own in enumerate(candidates)]
        unseen = [set(row) == {UNSEEN} for row in scores]
        self._name_failures(unseen, "no candidate among the likeliest first tokens")
        return scores

    def _scores(self, completion: _Completion, candidates: Sequence[str]) -> list[float]:
        likeliest = completion.logprobs[0].likeliest if completion.logprobs else []
        seen = [(token.strip().lower(), logprob) for token, logprob in likeliest]
        if not seen:
            raise CannotScore(f"{self._url} gives no log-probabilities. Use answer_by=generation.")
        matches = [[value for token, value in seen if token == text.lower()] for text in candidates]
        if not any(matches) and not completion.text:
            raise CannotScore(
                f"{self._url} gave an empty reply, with no candidate among its likeliest tokens. "
                "A model that reasons first cannot be scored. Use answer_by=generation."
            )
        return [float(np.logaddexp.reduce(values or [UNSEEN])) for values in matches]

    def _name_failures(self, failed: Sequence[bool], what: str) -> None:
        """Note the prompts that got no answer. Stop if there are several and none got one."""
        message = f"{self._url} gave {what} for {sum(failed)} of {len(failed)} prompts"
        if len(failed) > 1 and all(failed):
            raise UserError(f"{message}, so nothing is scored. Check the server and model.name.")
        if any(failed):
            note(f"{message}. They count as unparsable.")

    def _ask_all(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        fields: Sequence[dict[str, Any]],
        listener: Listener | None = None,
    ) -> dict[int, _Completion]:
        """By row. A row that the listener ends is not waited for, and is missing."""

        def address(digest: str) -> str:
            with self._lock:
                image = images(digest)
            data = base64.b64encode(encode_image(image, lossless=True)[0]).decode("ascii")
            return f"data:image/png;base64,{data}"

        def ask(row: int) -> _Completion:
            body = {"model": self._name, "messages": chat_messages(prompts[row], address)}
            for _ in range(self._config.retries + 1):
                completion = self._complete(body | fields[row])
                may_be_empty = completion.logprobs or completion.ran_out or "stop" in fields[row]
                if completion.text or may_be_empty:
                    break
            return completion

        pool, completions = ThreadPoolExecutor(self._config.concurrency), {}
        try:
            pending = {pool.submit(ask, row): row for row in range(len(prompts))}
            while pending:
                wait(pending, _SECONDS_BETWEEN_TICKS, FIRST_EXCEPTION)
                for request, row in list(pending.items()):
                    if request.done():
                        completions[pending.pop(request)] = completion = request.result()
                        if listener:
                            listener(row, completion.text)
                    elif listener and not listener(row, ""):
                        request.cancel()
                        del pending[request]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return completions

    def _complete(self, body: dict[str, Any]) -> _Completion:
        """Ask once, and again without each field that the server refuses by name.

        A temperature that the user chose is never left out.
        """
        body = {**self.more_fields, **body}
        optional = {*self.more_fields, *({"max_tokens"} if body["temperature"] else _REFUSED)}
        while True:
            left_out = self._refused & optional
            sent = {key: value for key, value in body.items() if key not in left_out}
            if "max_tokens" not in sent:
                sent["max_completion_tokens"] = body["max_tokens"]
            try:
                return self._server.complete(sent)
            except _Refusal as refusal:
                named = {key for key in optional if key in sent and key in str(refusal)}
                if not named:
                    raise
                with self._lock:
                    for key in sorted((named - self._refused) & _REFUSED.keys()):
                        note(f"{self._url} refuses {key}: {_REFUSED[key]}.")
                    self._refused |= named
                    self.settings = {**self.settings, "sampled": "temperature" in self._refused}


class _Refusal(UserError):
    """The server found fault with what a request holds."""


class _Server:
    """The official client, at the settings' pace, with its failures as `UserError`."""

    def __init__(self, url: str, config: EndpointConfig) -> None:
        import openai

        self._url = url
        self._config = config
        self._key = os.environ.get(KEY_VARIABLE, "")
        self._pace, self._next_turn = threading.Lock(), 0.0
        # What the environment holds for OpenAI's own service is not for this server.
        withheld = ["OpenAI-Organization", "OpenAI-Project"]
        if not self._key:
            withheld.append("Authorization")
        self._headers = dict.fromkeys(withheld, openai.omit)
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            timeout=config.timeout,
            max_retries=config.retries,
            # A redirect would carry the key and the images to another address.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._wait_for_turn]}
            ),
        )

    def models(self) -> list[str]:
        def names(record: Any) -> list[str]:
            return [str(entry.get("id")) for entry in record.get("data") or ()]

        return self._request(self._client.models.with_raw_response.list, {}, names)

    def complete(self, body: dict[str, Any]) -> _Completion:
        create = self._client.chat.completions.with_raw_response.create
        # As `extra_body`, fields pass that the client does not know, such as top_k.
        arguments = {"model": body["model"], "messages": [], "extra_body": body}
        return self._request(create, arguments, _Completion.read)

    def _request(self, call: Any, arguments: dict[str, Any], read: Callable[[Any], Read]) -> Read:
        """Make a request, and `read` the JSON of its reply."""
        import openai

        try:
            reply = call(**arguments, extra_headers=self._headers).http_response
        except openai.APIStatusError as error:
            status, text = error.status_code, error.response.text
            cause = f"status {status}: {text.replace(self._key, '…') if self._key else text:.300}"
            if status in (408, 409, 429) or status >= 500:
                raise self._failure(cause) from None
            advice = f" Set {KEY_VARIABLE}." if status in (401, 403) else ""
            kind = _Refusal if status in (400, 422) else UserError
            raise kind(f"{self._url} refused the request with {cause}.{advice}") from None
        except openai.APIConnectionError as error:
            raise self._failure(str(error.__cause__ or error)) from None
        try:
            return read(reply.json())
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise UserError(
                f"{self._url} does not answer as a chat endpoint does: {reply.text[:100]!r}"
            ) from None

    def _failure(self, cause: str) -> UserError:
        return UserError(
            f"{self._url} failed {self._config.retries + 1} times ({cause}). "
            "The same command carries on."
        )

    def _wait_for_turn(self, _request: object) -> None:
        if self._config.requests_per_minute:
            with self._pace:
                time.sleep(max(0, self._next_turn - time.monotonic()))
                self._next_turn = time.monotonic() + 60 / self._config.requests_per_minute
