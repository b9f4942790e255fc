"""A model behind an OpenAI-compatible chat endpoint, such as vLLM's."""

import base64
import json
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any

import numpy as np
from pydantic import Field

from mmicl.config import Section
from mmicl.errors import UserError, note
from mmicl.files import fingerprint
from mmicl.media import ImageLoader, encode_image
from mmicl.predict import Predictor
from mmicl.prompt import Image, Prompt, Proxy, join_text

KEY_VARIABLE = "MMICL_API_KEY"
MAX_REPLY_BYTES = 16 << 20
MAX_WAIT_SECONDS = 120
UNSEEN = -100.0
"""The score of a candidate that is not among the 20 likeliest first tokens."""


class EndpointConfig(Section):
    name: str | None = None
    """The model to ask for. Default: the only one that the server lists."""
    concurrency: int = Field(8, ge=1, le=256)
    requests_per_minute: float | None = Field(None, gt=0)
    retries: int = Field(5, ge=0)
    """After a timeout, a broken connection, status 429 or 5xx, or an empty reply."""
    backoff: float = Field(1, ge=0)
    """Seconds before the first retry. It doubles, unless the server says how long to wait."""
    timeout: float = Field(120, gt=0)
    max_images: int = Field(64, ge=1)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key and the pictures to another address."""

    def redirect_request(self, *_: Any) -> None:
        return None


class EndpointPredictor(Predictor):
    scores_any_text = False

    def __init__(self, url: str, config: EndpointConfig) -> None:
        self._url, self._config = url.rstrip("/"), config
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._pace, self._next_turn = threading.Lock(), 0.0
        self._name = config.name or self._only_model()
        self.fingerprint = fingerprint([self._url, self._name])

    def _only_model(self) -> str:
        names = [entry.get("id") for entry in self._request("models").get("data", [])]
        if len(names) != 1:
            raise UserError(f"{self._url} serves {names[:10]}. Choose one with model.name=…")
        return str(names[0])

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.images) <= self._config.max_images

    def generate_prompts(
        self, prompts: Sequence[Prompt], images: ImageLoader, max_new_tokens: int = 32
    ) -> list[str]:
        return [_text(c) for c in self._ask_all(prompts, images, {"max_tokens": max_new_tokens})]

    def score_prompts(
        self, prompts: Sequence[Prompt], candidates: Sequence[Sequence[str]], images: ImageLoader
    ) -> list[list[float]]:
        """From the first token's probabilities, which is all that such servers tell."""
        if not all(text.isalnum() and len(text) < 6 for row in candidates for text in row):
            raise UserError("An endpoint scores only short words. Use answer_by=generation.")
        options = {"max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        scores = []
        for choice, row in zip(self._ask_all(prompts, images, options), candidates, strict=True):
            try:
                top = choice["logprobs"]["content"][0]["top_logprobs"]
                seen = [(entry["token"].strip().lower(), float(entry["logprob"])) for entry in top]
            except (KeyError, IndexError, TypeError):
                raise UserError(f"{self._url} gives no log-probabilities.") from None
            found = ([value for token, value in seen if token == text.lower()] for text in row)
            scores.append([float(np.logaddexp.reduce(values or [UNSEEN])) for values in found])
        return scores

    def _ask_all(
        self, prompts: Sequence[Prompt], images: ImageLoader, options: dict[str, Any]
    ) -> list[Any]:
        reading = threading.Lock()

        def part(segment: Any) -> dict[str, Any]:
            if not isinstance(segment, Image):
                return {"type": "text", "text": segment}
            with reading:
                picture = images(segment.hash)
            data = base64.b64encode(encode_image(picture, lossless=True)[0]).decode("ascii")
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

        def ask(prompt: Prompt) -> Any:
            segments = join_text(s for s in prompt.segments if not isinstance(s, Proxy))
            messages = [{"role": "user", "content": [part(segment) for segment in segments]}]
            body = {"model": self._name, "messages": messages, "temperature": 0} | options
            for _ in range(self._config.retries + 1):
                choice = (self._request("chat/completions", body).get("choices") or [{}])[0]
                if _text(choice) or choice.get("logprobs"):
                    return choice
            note(f"{self._url} keeps giving an empty reply, which counts as unparsable.")
            return choice

        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            return list(pool.map(ask, prompts))
        finally:
            pool.shutdown(cancel_futures=True)

    def _wait_for_turn(self) -> None:
        if self._config.requests_per_minute:
            with self._pace:
                time.sleep(max(0, self._next_turn - time.monotonic()))
                self._next_turn = time.monotonic() + 60 / self._config.requests_per_minute

    def _request(self, route: str, body: Any = None) -> dict[str, Any]:
        headers, url = {"Content-Type": "application/json"}, f"{self._url}/{route}"
        if key := os.environ.get(KEY_VARIABLE):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        for attempt in range(self._config.retries + 1):
            wait = self._config.backoff * 2**attempt
            self._wait_for_turn()
            try:
                with self._opener.open(request, timeout=self._config.timeout) as reply:
                    return dict(json.loads(reply.read(MAX_REPLY_BYTES)))
            except urllib.error.HTTPError as error:
                cause = f"status {error.code}: {error.read(300).decode(errors='replace')}"
                cause = cause.replace(key, "…") if key else cause
                if error.code not in (408, 429) and error.code < 500:
                    advice = f" Set {KEY_VARIABLE}." if error.code in (401, 403) else ""
                    raise UserError(f"{url} refused the request with {cause}.{advice}") from None
                asked = error.headers.get("Retry-After", "")
                wait = int(asked) if asked.isdecimal() else wait
            except (OSError, HTTPException, ValueError, TypeError) as error:
                cause = str(error)
            if attempt < self._config.retries:
                time.sleep(min(wait, MAX_WAIT_SECONDS))
        raise UserError(f"{url} failed {attempt + 1} times ({cause}). The same command carries on.")


def _text(choice: Any) -> str:
    content = (choice.get("message") or {}).get("content")
    return content.strip() if isinstance(content, str) else ""
