"""Which of a question's candidates a reply chooses."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from mmicl.episodes.replies import unwrapped
from mmicl_eval.metrics import replies
from mmicl_eval.metrics.replies import bare, normal_form

LETTERS = string.ascii_uppercase
_TRUTH_VALUES = {"true": "yes", "1": "yes", "false": "no", "0": "no"}
# A name is not mentioned as part of a longer word or number, nor with a sign that it lacks.
_BEFORE = r"(?<![\w+\-−<>≤≥±$€£#])(?<!\d[.,/:])"
_AFTER = r"(?![\w+\-−#%°]|[.,/:]\d|['’]t\b)"
_ENDS_CLAUSE = re.compile(r"""[*"'`\])]*[ \t]*(?:[.,;:!?)\n]|$|(?:or|and|because)\b)""")
# These follow an option's letter, and never the article "A": marks, verbs and linking words.
_FOLLOWS_LETTER = re.compile(
    r"[.):,;?*\]]| *(?:\n|$)| [-–—] "
    r"| (?:is|isn't|was|has|does|seems|fits|matches|looks|appears|describes|shows|depicts|applies"
    r"|corresponds|makes|works|suits|agrees|captures|represents|best|because|or|and|but|nor|as"
    r"|since|based|given|due|for|from|with|in|on|at|by|of|to|if|so|which|that|here|then|it|the"
    r"|though|although|considering|judging|according|overall|goes|stands|wins|names|identifies)\b(?!-)"
    r"| (?:most )?(?:clearly|probably|likely)(?:[.!]|$)|['’]s (?:right|correct|the)\b"
)
_WITHIN_SENTENCE = re.compile(r"\b(?:[a-z]+|Option|Choice|Letter|Answer|Select|Choose|Pick) $")
_NAMES_OPTION = re.compile(r"\b(?:option|choice|letter) $", re.IGNORECASE)
_NO_ARTICLE_BEFORE = re.compile(
    r" (?:would|should|could|must|will|can|may|might) (?:be|fit|seem|match)\b"
    r"| (?:[a-z]+ly )?(?:[aei]|o(?!n))[a-z]| [a-z]+ly (?:is|fits|matches|seems|describes|names)\b"
)
_STARTS_CLAUSE = re.compile(
    r"(?:^|[.,;:!?(*\[\n]|\b(?:option|so|but|is|it's|not|or|and|be|think|say|probably)) *$", re.I
)
_SMALL_LETTER = re.compile(r"(?:option |choice )?([a-z])\)?", re.IGNORECASE)
_NO_AS_IN_NONE = re.compile(r"no (?:idea|clue|doubt)\b", re.IGNORECASE)
_NEGATES = re.compile(
    r"(?:\b(?:not|never|neither|nor|cannot|rather than|instead of|rules? out"
    r"|(?:there is|there are|there's|see) no)|n't) "
    r"""(?:(?:be|an?|the|option|think it(?:'s| is)) )*[(*"']*$""",
    re.IGNORECASE,
)
_REJECTS = re.compile(
    r"""[)*"']*(?:\? (?:no|hardly)| (?:can't|cannot) be (?:right|correct|it)"""
    r"| (?:is|was|seems|looks|would be)(?: (?:wrong|incorrect|unlikely|ruled out|tempting)"
    r"|(?: not|n't) (?:right|correct|it|the (?:\w+ )?(?:answer|one|option|choice))))\b",
    re.IGNORECASE,
)
_AFFIRMS = re.compile(
    r"""[)*"']* is (?:(?:right|correct)\b(?! \w)|(?:the|my) (?:\w+ )?(?:answer|option|choice)\b)""",
    re.IGNORECASE,
)
_HEDGES = re.compile(r"\W*\b(?:or|and)\b(?: maybe| perhaps)?\W*|\W?[,/]\W{0,3}", re.IGNORECASE)
_LISTED = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):] ")
_NEARBY = 40


@dataclass(frozen=True)
class _Mention:
    index: int
    start: int
    end: int


def find_choice(reply: str, candidates: Sequence[str], options: Sequence[str] = ()) -> str | None:
    """The candidate that a reply is, states last, starts with, or alone mentions and accepts.

    Where the candidates are letters, `options` are the texts that they stand for.
    """
    if reply in candidates:
        return reply
    text = replies.own_turn(replies.answer_field(unwrapped(replies.without_reasoning(reply))))
    index = _chooser(tuple(candidates), tuple(options)).choose(text) if text else None
    return None if index is None else candidates[index]


def core(candidate: str) -> str:
    """A candidate without the phrase round it: "Answer: B." is "B"."""
    return bare(candidate.removeprefix("Answer: "))


def lettered_options(text: str, answers: Sequence[str]) -> list[str]:
    """The options that a text lists last, as "A. red" or "(A) red".

    There are none unless `answers` are their letters in order, or a single one of them.
    """
    options: list[str] = []
    _, *pieces = _LISTED.split(text)
    for letter, rest in zip(pieces[::2], pieces[1::2], strict=True):
        if letter == "A":
            options = []
        if letter == LETTERS[len(options) : len(options) + 1]:
            options.append(rest.strip().split("\n")[0])
    letters = [*LETTERS[: len(options)]]
    given = [core(answer) for answer in answers]
    are_letters = given[0] in letters if len(given) == 1 else given[: len(letters)] == letters
    return options if len(options) > 1 and are_letters else []


class _Chooser:
    def __init__(self, candidates: tuple[str, ...], options: tuple[str, ...]) -> None:
        names = self._names = [core(candidate) for candidate in candidates]
        self._lettered = all(len(name) == 1 and name in LETTERS for name in names[:2])
        self._yes_no = sorted(name.lower() for name in names[:2]) == ["no", "yes"]
        # A letter is a place among the options, unless some options are letters themselves.
        own = {name: n for n, name in enumerate(names) if len(name) == 1 and name in LETTERS}
        self._letters = own or {letter: n for n, letter in enumerate(LETTERS[: len(names)])}
        self._texts = [*enumerate(names), *enumerate(map(bare, options))]
        self._words: dict[str, int] = {}
        for index, text in self._texts:
            if text and text not in own:
                self._words.setdefault(text.lower(), index)
        words = "|".join(map(re.escape, sorted(self._words, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(
            rf"{_BEFORE}(?:(?i:option) (?P<number>\d{{1,3}})(?!\d)(?i:[:.] (?:{words}){_AFTER})?"
            rf"|(?P<listed>[A-Z])(?:[.:]|\)\.?| -) (?i:{words}){_AFTER}"
            rf"|(?P<word>(?i:{words})){_AFTER}|(?P<letter>[A-Z]){_AFTER})"
        )

    def choose(self, text: str) -> int | None:
        if (index := self._exactly(text)) is not None:
            return index
        stated = replies.statements(text)
        if (index := self._exactly(replies.correction(text, stated))) is not None:
            return index
        for line in reversed(stated):
            if self._lettered and line.startswith("A ") and f" is {line}" in text:
                line = f"option {line}"  # Within a sentence, the article would be "a".
            short = replies.without_explanation(line)
            for index in (self._exactly(line), self._mentioned(line), self._exactly(short)):
                if index is not None:
                    return index
            brief = len(short.split()) <= replies.FEW_WORDS
            if brief or self._mentions(short) or "none of" in short.lower():
                return self._mentioned(short)  # It gave an answer, though perhaps no candidate.
        return self._mentioned(text)

    def _exactly(self, text: str) -> int | None:
        if not (text := bare(text)):
            return None
        if self._yes_no:
            text = _TRUTH_VALUES.get(text.lower(), text)
        for form in (str, str.lower, normal_form):
            wanted = form(text)
            if equal := [index for index, name in self._texts if form(name) == wanted]:
                return equal[0]
        letter = None if self._yes_no else _SMALL_LETTER.fullmatch(text)
        return self._letters.get(letter[1].upper() if letter else text)

    def _mentioned(self, text: str) -> int | None:
        mentions = self._mentions(text)
        rejected = {
            mention.index
            for mention in mentions
            if _NEGATES.search(text[max(mention.start - _NEARBY, 0) : mention.start])
            or _REJECTS.match(text, mention.end)
        }
        kept = [mention for mention in mentions if mention.index not in rejected]
        if affirmed := {m.index for m in kept if _AFFIRMS.match(text, m.end)}:
            return affirmed.pop() if len(affirmed) == 1 else None
        if kept and re.fullmatch(r"\W*(?:option \W*)?", text[: kept[0].start], re.IGNORECASE):
            others = [mention for mention in kept if mention.index != kept[0].index]
            return None if others and _wavers(text, kept[0], others[0]) else kept[0].index
        return kept[0].index if len({mention.index for mention in kept}) == 1 else None

    def _mentions(self, text: str) -> list[_Mention]:
        mentions = []
        for match in self._pattern.finditer(text):
            if _NO_AS_IN_NONE.match(text, match.start()) and match[0].lower() == "no":
                continue
            if match["number"]:
                index = int(match["number"])
            elif match["word"]:
                index = self._words.get(match["word"].lower(), -1)
            elif self._is_letter(text, match):
                index = self._letters.get(match["listed"] or match["letter"], -1)
            else:
                index = self._words.get(match[0].partition(" ")[2].lower(), -1)
            if 0 <= index < len(self._names):
                mentions.append(_Mention(index, *match.span()))
        return mentions

    def _is_letter(self, text: str, match: re.Match[str]) -> bool:
        """Whether a capital names an option, unlike those of "A cat" and "vitamin B"."""
        before = text[max(match.start() - _NEARBY, 0) : match.start()]
        apart = match["listed"] or _FOLLOWS_LETTER.match(text, match.end())
        if not self._lettered:
            return bool(_NAMES_OPTION.search(before) or (apart and _STARTS_CLAUSE.search(before)))
        if apart or not re.match(r" [a-z]|['’]", text[match.end() :][:2]):
            return True
        if match[0] == "A":  # The article has a capital only at the start of a sentence.
            no_article = _NO_ARTICLE_BEFORE.match(text, match.end())
            return bool(no_article or _WITHIN_SENTENCE.search(before))
        return match[0] != "I" or bool(_NAMES_OPTION.search(before))


def _wavers(text: str, first: _Mention, second: _Mention) -> bool:
    """Whether a reply offers two candidates alike, or copies out the list of options."""
    between = text[first.end : second.start]
    if (first.index, second.index) == (0, 1) and between.strip(" .") == "\n":
        return True
    hedged = _HEDGES.fullmatch(between[:_NEARBY]) and len(between) <= _NEARBY
    return bool(hedged and _ENDS_CLAUSE.match(text, second.end))


_chooser = lru_cache(maxsize=1024)(_Chooser)
