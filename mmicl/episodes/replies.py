"""What a model wrote, whether it had finished, and what only wraps its answer."""

import re

REPLY_TOKENS = 512
"""The usual limit of a reply that a person reads."""

_FENCED = re.compile(r"(```+|~~~+)(?:[\w+-]*[ \t]*\r?\n(?=\s*[^\s`~]))?(.*?)(?:\1|\Z)", re.DOTALL)
_BEFORE_FENCE = re.compile(r"\A[^\n`~]*:\s*(?=```|~~~)")
_END_TOKEN = re.compile(
    r"(?:</s>|<eos>|<end_of_(?:turn|utterance)>|<\|(?:im_end|endoftext|end|eot_id)\|>)\Z"
)
_BOLD_START = re.compile(r"\A\*\*([^*\s][^*\n]*)\*\*(?!\w)")
_WRAPPERS = [
    re.compile(pattern + r"[.!]?", re.DOTALL | re.IGNORECASE)
    for pattern in (
        r"`([^`]+)`",
        r"\*([^*]+)\*",
        r'"([^"]+)"',
        r"'([^']+)'",
        r"[“‘«「]([^“”‘’«»「」]+)[”’»」]",
        r"<(?:answer|b|strong|code|p)>([^<>]+)</\w+>",
        r"<\|begin_of_box\|>([^|]+)<\|end_of_box\|>",
        r"\$*\\boxed\{([^{}]+)\}\$*",
        r'\{\s*"answer"\s*:\s*("[^"\\]+"|[\w.+-]+)\s*\}',
    )
]
_MOST_WRAPPERS = 4


class CutReply(str):
    """A reply that reached its limit of tokens before its end. A whole one is a plain `str`."""


def unwrapped(reply: str) -> str:
    """A reply without its end token, code fences, and the quotes, bold or tags round it all."""
    text = _BEFORE_FENCE.sub("", _END_TOKEN.sub("", reply.strip()))
    text = _FENCED.sub(lambda fenced: fenced[2].strip(), text)
    for _ in range(_MOST_WRAPPERS):
        text = _BOLD_START.sub(r"\1", text.strip())
        match = next(filter(None, (wrapper.fullmatch(text) for wrapper in _WRAPPERS)), None)
        if not match:
            break
        text = match[1]
    return text.strip()
