"""What a document says: its lines of print, and the true value of each field."""

import random
import textwrap
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import zip_longest

from mmicl_data.generators.documents.issuers import Issuer
from mmicl_data.generators.documents.vocabulary import Shape, fill, invent, pattern_of, vocabulary

AMOUNTS = ("subtotal", "discount", "tax", "total", "paid", "change")
_FIRST_DAY, _DAYS = date(2005, 1, 1), 9000
_LATER_DATES = ("due_date", "expiry")


@dataclass(frozen=True)
class Line:
    cells: tuple[str, ...] = ()
    """The first is at the left, and the others end at tab stops. Without any, it is a divider."""
    centred: bool = False
    bold: bool = False
    scale: float = 1


@dataclass(frozen=True)
class Document:
    issuer: Issuer
    shape: Shape
    blocks: tuple[tuple[Line, ...], ...]
    values: dict[str, str]
    """Each field as it is printed. Amounts are without their currency."""
    currency: str
    """What is printed before each of those amounts, if anything."""
    seed: int
    """Decides its wear."""


def compose(issuer: Issuer, rng: random.Random) -> Document:
    return _Composer(issuer, rng).document()


class _Composer:
    """`_house` makes the choices that an issuer keeps, and `_rng` those of one document.

    So no draw from `_house` may depend on one from `_rng`.
    """

    def __init__(self, issuer: Issuer, rng: random.Random) -> None:
        self._issuer, self._rng = issuer, rng
        self._house = house = random.Random(issuer.style)
        words = vocabulary()
        kinds = list(words.kinds.values())
        self._kind = house.choices(kinds, [kind.share for kind in kinds])[0]
        self._captions = {n: house.choice(f.captions or [""]) for n, f in words.fields.items()}
        self._colon = house.choice((": ", ": ", " : ", " "))
        self._columns = house.randint(32, 44)
        self._currency = pattern_of("currency", house) if self._usually(0.35) else ""
        self._decimal_mark = "." if self._usually(0.9) else ","
        self._date_format = house.choice(words.dates)
        self._day = _FIRST_DAY + timedelta(rng.randrange(_DAYS))
        self._values: dict[str, str] = {}

    def _usually(self, share: float) -> bool:
        """Whether the issuer has a habit that this share of issuers have."""
        return self._house.random() < share

    def document(self) -> Document:
        title = Line((self._house.choice(self._kind.titles),), True, self._usually(0.6), 1.15)
        head, details = self._head(), self._details()
        charges = self._charges(*self._kind.items) if self._kind.items else []
        if self._usually(0.15):
            blocks = [[title], head]
        else:
            blocks = [head, [title]] if self._usually(0.85) else [head]
        blocks += [details, *charges] if self._usually(0.75) else [*charges, details]
        blocks.append(self._foot())
        case = str.upper if self._usually(0.45) else str
        return Document(
            issuer=self._issuer,
            shape=self._house.choice(self._kind.shapes),
            blocks=tuple(
                tuple(replace(line, cells=tuple(map(case, line.cells))) for line in block)
                for block in blocks
            ),
            values={name: case(value) for name, value in self._values.items()},
            currency=case(self._currency),
            seed=self._rng.getrandbits(32),
        )

    def _captioned(self, field: str, value: str) -> str:
        self._values[field] = value
        return f"{self._captions[field]}{self._colon}{value}"

    def _head(self) -> list[Line]:
        issuer, house = self._issuer, self._house
        own = random.Random(issuer.name)  # For what recurs, but not in a namesake's documents.
        centred, scale = self._usually(0.85), house.choice((1, 1, 1, 1.15, 1.3))
        name, below = issuer.name.upper() if self._usually(0.6) else issuer.name, []
        self._values |= {"name": name, "address": " ".join(issuer.address)}
        if self._usually(0.55):
            below.append(invent("registration", own))
        if self._usually(0.25) and below and below[0].startswith("("):
            name += f" {below.pop()}"
        address = [self._values["address"]] if self._usually(0.3) else issuer.address
        below += [part for line in address for part in _wrap(line, self._columns)]
        contacts = [self._captioned("phone", issuer.phone)] if self._usually(0.8) else []
        if self._usually(0.25):
            contacts.append(f"Fax{self._colon}{invent('phone', own)}")
        if self._usually(0.6):
            contacts.append(self._captioned("tax_number", issuer.tax_number))
        bold, logo = self._usually(0.6), max(issuer.name.split(), key=len)
        return [
            *([Line((logo,), centred, True, 2)] if self._usually(0.2) else []),
            *(Line((part,), centred, bold, scale) for part in _wrap(name, self._columns / scale)),
            *(Line((text,), centred) for text in (*below, *contacts)),
        ]

    def _details(self) -> list[Line]:
        usual, others = self._kind.details[:3], self._kind.details[3:]
        fields = [*usual, *(field for field in others if self._usually(0.45))]
        self._house.shuffle(fields)
        texts = {field: self._captioned(field, self._detail(field)) for field in fields}
        if self._usually(0.25):
            texts["date"] = self._values["date"]
        if self._usually(0.65) and "time" in texts:
            del texts["time"]
            texts["date"] += f" {self._values['time']}"
        if self._usually(0.6):
            return [Line((text,)) for text in texts.values()]
        lines, cells = [], list(texts.values())
        for left, right in zip_longest(cells[::2], cells[1::2], fillvalue=""):
            fits = len(left + right) < self._columns - 2
            lines += [Line((left, right))] if fits else [Line((left,)), Line((right,))]
        return lines

    def _detail(self, field: str) -> str:
        rng = self._rng
        if field == "date":
            return self._date(self._day)
        if field in _LATER_DATES:
            return self._date(self._day + timedelta(rng.randint(7, 90)))
        if field == "time":
            hour, half = rng.randint(6, 23), ("AM", "PM")
            parts = {"m": rng.randrange(60), "s": rng.randrange(60), "half": half[hour // 12]}
            return self._house.choice(vocabulary().times).format(
                h=hour, h12=hour % 12 or 12, **parts
            )
        return fill(pattern_of(field, self._house), rng)

    def _date(self, day: date) -> str:
        month = vocabulary().patterns["month"][day.month - 1]
        return self._date_format.format(
            d=day.day, m=day.month, y=day.year, yy=day.year % 100, month=month
        )

    def _money(self, cents: int) -> str:
        return f"{cents / 100:.2f}".replace(".", self._decimal_mark)

    def _charges(self, fewest: int, most: int) -> list[list[Line]]:
        """The block of the items, and that of their sums."""
        rng, dearest = self._rng, self._house.choice((900, 2000, 2000, 6000, 25000))
        step, layout = self._house.choice((1, 5, 10, 10)), self._house.choice(("row", "two", "sum"))
        headings = {"sum": ("Item", "Amount")}.get(
            layout, ("Description", "Qty", "Price", "Amount")
        )
        lines = [Line(headings, bold=self._usually(0.4))] if self._usually(0.7) else []
        subtotal = 0
        for _ in range(rng.randint(fewest, most)):
            item, count = invent("item", rng), rng.choice((1, 1, 1, 2, 2, 3, 5))
            price = rng.randrange(50, dearest, step)
            subtotal += count * price
            numbers = str(count), self._money(price), self._money(count * price)
            if layout == "sum":
                lines.append(Line((f"{count} x {item}", numbers[-1])))
            elif layout == "row":
                lines.append(Line((item[:14], *numbers)))
            else:
                lines += [Line((item,)), Line((fill("########", rng), *numbers))]
        return [lines, self._sums(subtotal)]

    def _sums(self, subtotal: int) -> list[Line]:
        rng, house = self._rng, self._house
        rate, is_tax_added = house.choice((0, 5, 6, 7, 10, 20)), self._usually(0.5)
        has_discount, is_rounded = self._usually(0.25), self._usually(0.4)
        discount = subtotal * rng.choice((0, 5, 10, 20)) // 100 if has_discount else 0
        tax = (subtotal - discount) * rate // (100 if is_tax_added else 100 + rate)
        exact = subtotal - discount + (tax if is_tax_added else 0)
        total = 5 * round(exact / 5) if is_rounded else exact
        note = rng.choice((1, 100, 1000, 1000, 5000, 10000))
        paid = total + -total % note

        lines = [Line((f"Items{self._colon}{rng.randint(1, 12)}",))] if self._usually(0.3) else []
        if self._usually(0.7) or is_tax_added:
            lines.append(self._amount("subtotal", subtotal))
        if has_discount:
            lines.append(self._amount("discount", discount))
        if is_tax_added:
            lines.append(self._amount("tax", tax, f" {rate}%"))
        if is_rounded:
            lines.append(Line(("Rounding", self._money(total - exact))))
        bold, scale = self._usually(0.55), house.choice((1, 1, 1.15, 1.35))
        lines.append(replace(self._amount("total", total), bold=bold, scale=scale))
        if self._usually(0.8):
            lines += [self._amount("paid", paid), self._amount("change", paid - total)]
        if self._usually(0.45):
            taxed = self._money(total - tax), self._money(tax)
            lines += [Line(), Line(("Tax summary", "Amount", "Tax")), Line((f"{rate}%", *taxed))]
        if self._usually(0.3):
            return [_indented(line) for line in lines]
        return lines

    def _amount(self, field: str, cents: int, remark: str = "") -> Line:
        self._values[field] = self._money(cents)
        caption = f"{self._captions[field]}{remark}{self._colon}".rstrip()
        return Line((caption, self._currency + self._values[field]))

    def _foot(self) -> list[Line]:
        patterns = self._house.sample(vocabulary().patterns["footer"], self._house.randint(1, 3))
        return [Line((fill(pattern, self._rng),), centred=True) for pattern in patterns]


def _wrap(text: str, columns: float) -> list[str]:
    """Lines that give the text back when they are joined by spaces."""
    return textwrap.wrap(text, int(columns), break_long_words=False, break_on_hyphens=False)


def _indented(line: Line) -> Line:
    """A caption and its amount, both at the right."""
    return replace(line, cells=("", *line.cells)) if len(line.cells) == 2 else line
