"""Answers that are JSON objects or lists: their one spelling, and the schema that they share."""

import datetime
import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from mmicl.io.errors import UserError, shorten
from mmicl.io.jsonfiles import Number, parse_json
from mmicl.io.text import is_missing

Schema = dict[str, Any]
Structured = dict[str, Any] | list[Any]

MAX_NESTING = 8
MAX_VALUES = 1000
"""In one answer."""
ROWS_FOR_SCHEMA = 10_000
"""A source's schema is that of its first rows."""
MAX_SCHEMA_KEYS = 200
"""Objects with more keys among them are tables of names, and their schema takes any key."""
_FEWEST_TO_TELL = 4
_LENIENT = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)


def canonical(value: Any) -> str:
    """An answer as JSON on one line, in its own order of keys. `20.40` keeps its last digit."""
    count = 0

    def write(item: Any, depth: int) -> str:
        nonlocal count
        if (count := count + 1) > MAX_VALUES + 1:
            raise UserError(f"its answer has more than {MAX_VALUES:,} values")
        if not isinstance(item, Mapping | list | tuple):
            return _scalar(item)
        if depth >= MAX_NESTING:
            raise UserError(f"its answer is nested more than {MAX_NESTING} levels deep")
        if not isinstance(item, Mapping):
            return "[" + ", ".join(write(each, depth + 1) for each in item) + "]"
        pairs = (f"{_scalar(str(key))}: {write(each, depth + 1)}" for key, each in item.items())
        return "{" + ", ".join(pairs) + "}"

    return write(value, 0)


def _scalar(value: Any) -> str:
    if is_missing(value):
        return "null"
    if isinstance(value, Number | Decimal | float):
        if math.isinf(float(value)):
            raise UserError(f"its answer holds {value!s:.40}, which is no finite number")
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        value = value.isoformat()
    if not isinstance(value, str | int):
        raise UserError(f"its answer holds {shorten(value)}, which JSON cannot")
    return json.dumps(value, ensure_ascii=False)


def structured(text: str) -> Structured | None:
    """The object or list that a text spells, if it is one. Its numbers are `Number`s."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value: Structured = parse_json(text, "it", numbers_as_text=True)
    except UserError:
        return None
    return value


def json_type(task: str, answers: Sequence[str]) -> type | None:
    """`dict` or `list`, if a sample's answers are such. Text such as `[1, 2]` is no list."""
    wanted = list if task == "list" else dict
    if not answers:
        return wanted if task in ("list", "fields") else None
    return wanted if all(type(structured(answer)) is wanted for answer in answers) else None


def json_in(reply: str, wanted: type = dict) -> Structured | None:
    """The object, or list, that starts at a reply's first bracket, whatever stands around it."""
    if (start := reply.find("{" if wanted is dict else "[")) < 0:
        return None
    try:
        value: Structured = _LENIENT.raw_decode(reply, start)[0]
        canonical(value)  # It must be within an answer's limits.
    except (ValueError, RecursionError, UserError):
        return None
    return value


def merge_keys(order: list[str], keys: Iterable[str]) -> None:
    """Add the keys that `order` lacks, each after the one that it follows in `keys`."""
    place = 0
    for key in keys:
        if key not in order:
            order.insert(place, key)
        place = order.index(key) + 1


def schema_of(answers: Iterable[str]) -> Schema | None:
    """A JSON Schema that all these answers follow, if all are objects or all are lists.

    It fixes keys, their order and the types of values. A key that some answer lacks is optional.
    """
    values: list[Structured] = []
    for answer in answers:
        value = structured(answer)
        if value is None or (values and type(value) is not type(values[0])):
            return None
        values.append(value)
    return _schema(values) if values else None


def _schema(values: Sequence[Any]) -> Schema:
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(_type_of(value), []).append(value)
    if by_type.keys() == {"null"}:  # The examples do not show what it holds when it is filled.
        by_type["string"] = []
    types = sorted(by_type)
    schema: Schema = {"type": types[0] if len(types) == 1 else types}
    if items := [item for value in by_type.get("array", ()) for item in value]:
        schema["items"] = _schema(items)
    return schema | _properties(by_type.get("object", ()))


def _properties(objects: Sequence[dict[str, Any]]) -> Schema:
    uses = Counter(key for each in objects for key in each).values()
    if not 0 < len(uses) <= MAX_SCHEMA_KEYS or _are_names(uses, len(objects)):
        return {}
    order: list[str] = []
    for keys in sorted(dict.fromkeys(map(tuple, objects)), key=len, reverse=True):
        merge_keys(order, keys)
    held = {key: [each[key] for each in objects if key in each] for key in order}
    return {
        "properties": {key: _schema(values) for key, values in held.items()},
        "required": [key for key, values in held.items() if len(values) == len(objects)],
        "additionalProperties": False,
    }


def _are_names(uses: Collection[int], objects: int) -> bool:
    """Whether keys are data, as in `{"Espresso": 2.5}`: none is in all, and most are in one."""
    once = sum(count == 1 for count in uses)
    return objects >= _FEWEST_TO_TELL and max(uses) < objects and once > len(uses) / 2


def _type_of(value: Any) -> str:
    names = {dict: "object", list: "array", Number: "number", str: "string", bool: "boolean"}
    return names.get(type(value), "null")


def outline(schema: Any, depth: int = 0) -> str:
    """Any schema's keys, for a prompt: `shop, items [{name, price}]`. Empty if it has none."""
    if not isinstance(schema, Mapping) or depth > 2 * MAX_NESTING:
        return ""
    if "items" in schema:
        return outline(schema["items"], depth + 1)

    def nested(inner: Any) -> str:
        keys = outline(inner, depth + 1)
        keys = f"{{{keys}}}" if keys else ""
        if isinstance(inner, Mapping) and "array" in str(inner.get("type")):
            return f" [{keys}]"
        return f" {keys}" if keys else ""

    properties = schema.get("properties")
    pairs = properties.items() if isinstance(properties, Mapping) else ()
    return ", ".join(f"{key}{nested(inner)}" for key, inner in pairs)
