"""Reading a reply: its reasoning is set aside, and the answer that it states last is its answer."""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

FEW_WORDS = 3
"""So many words may be an answer, where more are a remark."""
_THINKING = "(?:think|thinking|thought|reasoning)"
_OPENS = re.compile(rf"<{_THINKING}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>", re.IGNORECASE)
_CLOSES = re.compile(rf"</{_THINKING}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>", re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\n[ \t]*(?:Question|Q|User|Human):|\n\nimage \d+ is ")
_STATES = re.compile(
    r"""
      <answer> | <\|begin_of_box\|> | (?P<box>\\boxed\{) | ^\#\#\#\#(?=\ [-\d])
    | 答案(?:是|为)?[:：]?
    | (?<!this\ )(?<!that\ )
      \b(?:answer|(?:correct|right|best|final|my)\ (?:option|choice|letter))
      (?:\ (?:to|for)\ (?:the|this|your)\ question|\ here)?
      (?: [*_"']{0,3}\ ?[:：=](?:\*\*(?=\s))?
        | \*{0,2}\ (?:is|would\ be|should\ be|must\ be)\b\*{0,2}:?
          (?!\ (?:not|because|obvious|based\ on|clear\ from|\w+ed\ (?:by|from))\b) )
    | \bI(?:'d|'ll|\ would|\ will)?\ (?:choose|pick|select|go\ with)\b:?
    """,
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_ANSWER_KEYS = ("final_answer", "answer", "choice", "option", "prediction", "label")
_ENDS = re.compile(r"</answer>|<\|end_of_box\|>", re.IGNORECASE)
_RETRACTS = re.compile(
    r"\b(?:wait|actually|sorry|correction|on second thoughts?|I meant?|or rather)\b[,:.!]*"
    r"(?: no,(?= \w))? +(?:it(?:'s| is) )?",
    re.IGNORECASE,
)
_EXPLAINS = re.compile(r"[.!;] (?!or\b)|,? (?:because|since)\b|, (?:as|not)\b", re.IGNORECASE)

_CLOSING = ".,;:!?…。，！？ \t\r\n"
_WRAPPED = re.compile(
    r"""(\*\*|[*`"']|\$\$?)(?P<a>.+)\1 | [“‘](?P<b>.+)[”’] | \\[(\[](?P<c>.+)\\[)\]]
    | \\(?:text|textbf|mathrm)\{(?P<d>[^{}]+)\} | \((?P<e>[^\W\d]+)\)""",
    re.VERBOSE,
)
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
NUMBERS = {word: digits for word, digits in DIGITS.items() if int(digits) <= 10} | {"none": "0"}
"""The words that the VQA challenge reads as numbers."""
_LETTER = r"[^\W\d_]"
_SPELLING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[−‐‑–]", "-"),
        (r"(?<=\d), ?(?=\d{3}(?!\d))", ""),  # 1,000
        (r"\.(?!\d)", ""),  # U.S.A.
        (rf"(?<={_LETTER})['’]", ""),  # don't
        (rf"(?<={_LETTER}{{2}})(?:[-_]| - )(?=\w)|(?<=\w)(?:[-_]| - )(?={_LETTER}{{2}})", " "),
        (rf"(?<![\w+-])(?:an?|the) (?={_LETTER}{{2}})", ""),
    )
]
_TOKEN = re.compile(rf"\d*\.?\d+|{_LETTER}+|[^\s,]")


def without_reasoning(reply: str) -> str:
    """What follows the last reasoning block, and precedes any that is never closed.

    A chat template may open the block in the prompt, so its closing tag is enough.
    """
    *thoughts, after = _CLOSES.split(reply)
    if not thoughts:
        return _OPENS.split(reply)[0]
    before, *opened = _OPENS.split(thoughts[0])
    return _OPENS.split(after)[0].strip() or (before.strip() if opened else "")


def own_turn(text: str) -> str:
    """A reply up to where the model goes on to make up the next question."""
    return _NEXT_QUESTION.split(text.strip())[0]


def goes_on_to_next_question(reply: str) -> bool:
    """Whether a model has ended its own turn, though not its text."""
    return bool(_NEXT_QUESTION.search(without_reasoning(reply).strip()))


def answer_field(text: str) -> str:
    """The answer in a JSON object, whatever else that holds. Any other text stays."""
    try:
        fields = json.loads(text, parse_int=str, parse_float=str) if text.startswith("{") else {}
    except (ValueError, RecursionError):
        return text
    named = {key.lower(): value for key, value in fields.items()}
    value = next((named[key] for key in _ANSWER_KEYS if key in named), None)
    return value if isinstance(value, str) else text


def statements(text: str) -> list[str]:
    """The line after each "Answer:", "the answer is" and the like, in order."""
    marks, lines = list(_STATES.finditer(text)), []
    for mark, end in zip(marks, [*(m.start() for m in marks[1:]), len(text)], strict=False):
        rest = _ENDS.split(text[mark.end() : end])[0].strip()
        line = _in_braces(rest) if mark["box"] else rest.split("\n")[0]
        if line.count("**") % 2:  # The whole statement was bold.
            line = line.replace("**", "")
        if line.strip():
            lines.append(line.strip())
    return lines


def _in_braces(text: str) -> str:
    depth = 1
    for place, character in enumerate(text):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return text[:place]
    return text


def correction(text: str, stated: Sequence[str]) -> str:
    """The few words after a "wait," or "on second thoughts," that follows the last statement."""
    *before, after = _RETRACTS.split(text[text.rfind(stated[-1]) :] if stated else text)
    words = without_explanation(after.strip().split("\n")[0])
    return words if before and len(words.split()) <= FEW_WORDS else ""


def without_explanation(statement: str) -> str:
    return _EXPLAINS.split(statement)[0]


def final_answers(text: str) -> list[str]:
    """The readings of an open reply: its last statement, or else its first line."""
    text = own_turn(answer_field(text))
    stated = statements(text)
    line = stated[-1] if stated else text.split("\n")[0]
    if corrected := correction(text, stated):
        return [corrected, line] if _RETRACTS.search(line) else [corrected]
    return [line, without_explanation(line)] if stated else [line]


def bare(text: str) -> str:
    """An answer without closing punctuation, and without quotes or markup round the whole."""
    text = text.strip()
    for _ in range(4):
        text = text.rstrip(_CLOSING) or text[:1]
        if not (match := _WRAPPED.fullmatch(text)):
            break
        text = match[match.lastgroup or 0].strip()
    return text


@lru_cache(maxsize=65536)
def normal_form(answer: str) -> tuple[str, ...]:
    """An answer's words, numbers, signs and symbols, without case, articles or spacing."""
    text = plain = bare(" ".join(unicodedata.normalize("NFC", answer).casefold().split()))
    for pattern, replacement in _SPELLING:
        text = pattern.sub(replacement, text)
    return tuple(NUMBERS.get(token, token) for token in _TOKEN.findall(text)) or (plain,)
