"""A model behind an OpenAI-compatible chat endpoint, such as vLLM's."""

import base64
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from pydantic import Field

from mmicl.episodes.formats import Format, Wording, family_wording
from mmicl.episodes.prompt import Image, Prompt
from mmicl.episodes.replies import CutReply
from mmicl.io.config import Section
from mmicl.io.errors import UserError, note
from mmicl.io.files import fingerprint
from mmicl.io.images.decoding import ImageLoader, encode_image
from mmicl.predictors.base import Predictor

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


class EndpointPredictor(Predictor):
    scores_any_text = False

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

    def _only_model(self) -> str:
        names = [entry.get("id") for entry in self._server.models()]
        if len(names) != 1:
            raise UserError(f"{self._url} serves {names[:10]}. Choose one with model.name=…")
        return str(names[0])

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.images) <= self._config.max_images

    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        choices = self._ask_all(prompts, images, {"max_tokens": max_new_tokens})
        if any(_was_cut_off(choice) and not _text(choice) for choice in choices):
            raise UserError(
                f"{self._url} gave an empty reply: its {max_new_tokens} tokens ran out before the "
                "answer. A model that reasons first needs more, such as max_new_tokens=4096."
            )
        replies = [_reply(choice) for choice in choices]
        self._name_failures([not reply for reply in replies], "an empty reply")
        return replies

    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        """Score by the first token's probabilities, which is all that such servers tell."""
        if not all(text.isalnum() and len(text) < 6 for row in candidates for text in row):
            raise UserError("An endpoint scores only short words. Use answer_by=generation.")
        options = {"max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        choices = self._ask_all(prompts, images, options)
        scores = [self._scores(*pair) for pair in zip(choices, candidates, strict=True)]
        unseen = [set(row) == {UNSEEN} for row in scores]
        self._name_failures(unseen, "no candidate among the likeliest first tokens")
        return scores

    def _scores(self, choice: Any, candidates: Sequence[str]) -> list[float]:
        try:
            top = choice["logprobs"]["content"][0]["top_logprobs"]
            seen = [(entry["token"].strip().lower(), float(entry["logprob"])) for entry in top]
        except (KeyError, IndexError, TypeError):
            seen = []
        if not seen:
            raise UserError(f"{self._url} gives no log-probabilities. Use answer_by=generation.")
        matches = [[value for token, value in seen if token == text.lower()] for text in candidates]
        if not any(matches) and not _text(choice):
            raise UserError(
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
        self, prompts: Sequence[Prompt], images: ImageLoader, options: dict[str, Any]
    ) -> list[Any]:
        def address(digest: str) -> str:
            with self._lock:
                image = images(digest)
            data = base64.b64encode(encode_image(image, lossless=True)[0]).decode("ascii")
            return f"data:image/png;base64,{data}"

        def ask(prompt: Prompt) -> Any:
            body = {"model": self._name, "messages": chat_messages(prompt, address)} | options
            for _ in range(self._config.retries + 1):
                choice = self._complete(body | {"temperature": 0})
                if _text(choice) or choice.get("logprobs") or _was_cut_off(choice):
                    break
            return choice

        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            return list(pool.map(ask, prompts))
        finally:
            pool.shutdown(cancel_futures=True)

    def _complete(self, body: dict[str, Any]) -> Any:
        """Ask once, and again without each field that the server refuses by name."""
        while True:
            sent = {key: value for key, value in body.items() if key not in self._refused}
            if "max_tokens" not in sent:
                sent["max_completion_tokens"] = body["max_tokens"]
            try:
                return self._server.complete(sent)
            except _Refusal as refusal:
                named = {key for key in _REFUSED if key in sent and key in str(refusal)}
                if not named:
                    raise
                with self._lock:
                    for key in sorted(named - self._refused):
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

    def models(self) -> list[dict[str, Any]]:
        return self._listed(self._client.models.with_raw_response.list, "data", {})

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """The first choice of a chat completion. It is empty if the reply has none."""
        create = self._client.chat.completions.with_raw_response.create
        return next(iter(self._listed(create, "choices", body)), {})

    def _listed(self, call: Any, key: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        """Make a request, and return the objects that its reply lists under `key`."""
        import openai

        try:
            reply = call(**body, extra_headers=self._headers).http_response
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
            return [dict(item) for item in reply.json().get(key) or ()]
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


def _text(choice: Any) -> str:
    content = (choice.get("message") or {}).get("content")
    return content.strip() if isinstance(content, str) else ""


def _was_cut_off(choice: Any) -> bool:
    return bool(choice.get("finish_reason") == "length")


def _reply(choice: Any) -> str:
    is_whole = choice.get("finish_reason") not in ("length", "content_filter")
    return _text(choice) if is_whole else CutReply(_text(choice))
