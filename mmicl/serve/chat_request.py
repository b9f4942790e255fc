"""A request in OpenAI's chat protocol. A field that could not be honoured is refused."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from mmicl.episodes.replies import Decoding
from mmicl.io.errors import UserError
from mmicl.io.jsonfiles import parse_json
from mmicl.serve.refusals import Refusal

MAX_MESSAGES, MAX_PARTS, MAX_CHARACTERS = 512, 256, 200_000
MAX_CHOICES, MAX_REPLY_TOKENS = 16, 8192
_ASKS_NOTHING: dict[str, list[object]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "modalities": [["text"]],
    "store": [False],
    "annotations": [[]],
    "detail": ["auto"],
}
"""Fields that we lack, and the values at which they change nothing. Clients send them unasked."""
_Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and value not in _ASKS_NOTHING.get(name, ())
        }


class ImageUrl(_Fields):
    url: str


class Part(_Fields):
    type: Literal["text", "image_url"]
    text: _Text = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _holds_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has the field {self.type}, and no other")
        return self


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(max_length=MAX_PARTS)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _only_users_show_images(self) -> Self:
        if self.role != "user" and any(part.image_url for part in self.content):
            raise ValueError("only a user's message can hold an image")
        return self


class JsonSchema(_Fields):
    """The schema always holds. The other fields only label it."""

    schema_: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StreamOptions(_Fields):
    include_usage: bool = False


class ChatRequest(_Fields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, le=MAX_REPLY_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_REPLY_TOKENS)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[_Text] = []
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream: bool = False
    stream_options: StreamOptions | None = None
    as_written: bool = False
    """Ours: the messages are the whole prompt, so no way and no text of the model's is added."""
    user: str = ""
    """The caller's name for its own user. It changes no reply."""

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate(parse_json(body.decode("utf-8-sig"), "The request"))
        except UnicodeDecodeError:
            raise UserError("The request is not JSON in UTF-8.") from None
        except ValidationError as error:
            raise _refusal(error) from None
        request._check_together()
        return request

    def _check_together(self) -> None:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        if self.stream_options and not self.stream:
            raise Refusal("stream_options goes with stream: true.", "stream_options")
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs goes with logprobs: true.", "top_logprobs")
        if self.messages[-1].role != "user":
            raise Refusal("The last message must be the user's.", "messages")
        if sum(len(part.text) for each in self.messages for part in each.content) > MAX_CHARACTERS:
            raise Refusal(f"The messages have more than {MAX_CHARACTERS:,} characters.", "messages")

    def decodings(self, usual: Decoding) -> list[Decoding]:
        """One for each choice. `usual` has the limit and the schema where the request has none."""
        asks_for_draws = self.n > 1 or self.top_p < 1 or self.top_k is not None
        usual_temperature = 1.0 if asks_for_draws else 0.0
        decoding = Decoding(
            max_new_tokens=self.max_completion_tokens or self.max_tokens or usual.max_new_tokens,
            temperature=usual_temperature if self.temperature is None else self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop,
            schema=_schema(self.response_format) if self.response_format else usual.schema,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        if self.seed is None:
            return [decoding] * self.n
        return [replace(decoding, seed=self.seed + choice) for choice in range(self.n)]


def _schema(wanted: ResponseFormat) -> dict[str, Any] | None:
    if wanted.json_schema:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def _refusal(error: ValidationError) -> Refusal:
    first = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in first["loc"])
    param = "".join(steps).removeprefix(".") or None
    if first["type"] == "extra_forbidden":
        return Refusal(f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        cause = "it must be a JSON object"
    return Refusal(f"{param or 'The request'}: {cause}.", param, "invalid_value")
