"""One reply, written from scripted logits: schemas, stop texts, streaming and sampling."""

import json
import random
from collections import Counter

import jsonschema
import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

from mmicl.episodes.replies import CutReply, Decoding
from mmicl.io.errors import UserError
from mmicl.models.running.drafts import draft
from mmicl.models.running.grammar import Grammars
from mmicl.models.running.writer import Vocabulary, Writer

RECEIPT = {"shop": "(M) Café 图", "items": [1, 2.5], "total": ""}
TEXT = {"type": "string"}


def record(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


RECEIPTS = record(shop=TEXT, items={"type": "array", "items": {"type": "number"}}, total=TEXT)
SCHEMAS = [
    RECEIPTS,
    {},
    {"type": "object"},
    {"type": "integer", "minimum": 120},
    {"type": "number", "exclusiveMinimum": 0},
    {"enum": ["crème", "图", None]},
    {"type": "array", "items": record(name=TEXT | {"minLength": 3}), "minItems": 2},
    record(day=TEXT | {"pattern": r"^\d+/[a-z]*é$"}, mail=TEXT | {"format": "email"}),
    record(name=TEXT, inner={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
]


def trained_tokenizer(kind):
    """With tokens that span a key's end and a value's start, as real ones have."""
    steps, core = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    options = {"special_tokens": ["</s>"], "vocab_size": 400, "show_progress": False}
    if kind == "bytes":
        core.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = tokenizers.decoders.ByteLevel(), steps.ByteLevel.alphabet()
    else:
        core.pre_tokenizer, alphabet = steps.Metaspace(), [*map(chr, range(33, 127))]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    core.train_from_iterator([" " + json.dumps(RECEIPT), " one two"] * 3, trainer)
    if kind == "pieces":
        vocabulary = core.get_vocab()
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        merges = [*map(tuple, json.loads(core.to_str())["model"]["merges"])]
        core.model, ways = (
            tokenizers.models.BPE(vocabulary, merges, byte_fallback=True),
            tokenizers.decoders,
        )
        core.decoder = ways.Sequence([ways.Replace("▁", " "), ways.ByteFallback(), ways.Fuse()])
    return hf.TokenizersBackend(tokenizer_object=core, eos_token="</s>")


class Model:
    def __init__(self, kind):
        self.tokenizer = trained_tokenizer(kind)
        self.size, self.end = len(self.tokenizer) + 3, self.tokenizer.eos_token_id
        self.vocabulary = Vocabulary(self.tokenizer, {self.end}, self.decode)
        self.grammars = Grammars(self.tokenizer, {self.end}, self.answer_ids)

    def answer_ids(self, text):
        return [*self.tokenizer.encode(" " + text), self.end]

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def write(self, decoding, logits_after):
        """The writer at its end, and the pieces that its listener heard."""
        schema, pieces = decoding.schema, []
        held = None if schema is None else self.grammars.constraint(schema, decoding.max_new_tokens)
        writer = Writer([], decoding, self.vocabulary, held, lambda new: pieces.append(new) or True)
        writer.tell()
        while writer.reply is None:
            logits, writer.fed = logits_after(writer.ids)[None], len(writer.ids)
            writer.advance(logits, logits.argmax(-1).tolist())
        assert "".join(pieces) == writer.reply
        return writer, pieces

    def say(self, text, decoding):
        script = self.answer_ids(text)
        return self.write(decoding, lambda ids: torch.eye(self.size)[script[len(ids)]])


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def model(request):
    return Model(request.param)


def test_forced_text_has_the_tokenizers_own_tokens(model):
    text = json.dumps(RECEIPT, ensure_ascii=False)
    expected = model.tokenizer.encode(" " + text)
    writer, _ = model.say(text, Decoding(len(expected), schema=RECEIPTS))
    assert writer.ids == expected
    assert writer.reply == text and not isinstance(writer.reply, CutReply)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_replies_follow_the_schema_within_any_limit(model, schema):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(6):
        limit, habit = rng.randrange(70, 90), 2 * torch.randn(model.size, generator=generator)
        noisy = lambda _, habit=habit: habit + torch.randn(model.size, generator=generator)  # noqa: E731
        writer, _ = model.write(Decoding(limit, schema=schema), noisy)
        jsonschema.validate(json.loads(writer.reply), schema)
        assert writer.reply.usage.reply_tokens <= limit


def test_a_string_that_runs_on_is_closed_and_marked(model):
    writer, _ = model.say('{"shop": "' + "one two " * 40, Decoding(30, schema=RECEIPTS))
    fields = json.loads(writer.reply)
    assert isinstance(writer.reply, CutReply) and writer.reply.usage.reply_tokens in range(27, 31)
    assert fields.pop("shop").startswith("one two one")
    assert fields == {"items": [], "total": ""}


def test_the_fields_after_a_string_that_loops_are_still_written(model):
    def next_of(ids):
        text = model.decode(ids)
        if '"items"' not in text:
            return looping[len(ids)]
        rest = ' [7], "total": "9"}'.removeprefix(text.partition('"items":')[2])
        return model.grammars.byte_tokens[rest.encode()[0]]

    looping = model.answer_ids('{"shop": "' + "one two " * 200)
    writer, _ = model.write(
        Decoding(300, schema=RECEIPTS), lambda ids: torch.eye(model.size)[next_of(ids)]
    )
    fields = json.loads(writer.reply)
    assert isinstance(writer.reply, CutReply) and len(writer.ids) < 140
    assert fields.pop("shop").startswith("one two one")
    assert fields == {"items": [7], "total": "9"}


def test_a_tokenizer_without_braces_is_refused():
    words = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "</s>": 1, "a": 2}))
    tokenizer = hf.TokenizersBackend(tokenizer_object=words, eos_token="</s>")
    with pytest.raises(UserError, match="cannot write JSON"):
        Grammars(tokenizer, {1}, tokenizer.encode)


def nested(depth):
    schema = TEXT
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"$ref": "#/gone"}, "does not exist"),
        ({"not": TEXT}, "Unimplemented"),
        (TEXT | {"minLength": 5, "maxLength": 4}, "cannot be followed"),
        ({"type": "array", "minItems": 900}, "no short reply"),
        ({"const": {1, 2}}, "not JSON"),
        ({"enum": [*range(30_000)]}, "at most 100,000 bytes"),
        (nested(5000), "64 levels"),
        (RECEIPTS, "the limit is 5. Raise max_new_tokens"),
    ],
)
def test_a_schema_is_refused_with_its_cause(model, schema, message):
    with pytest.raises(UserError, match=message):
        model.grammars.constraint(schema, 5)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("two", "图 one"),
        (["END", "e t"], "图 on"),
        ("\n", "图 one two, E"),
        ("Ex", "图 one two, E"),
    ],
)
def test_a_stop_text_ends_the_reply_and_is_never_heard(model, stop, expected):
    writer, pieces = model.say("图 one two, E" + "\n" * 3, Decoding(20, stop=stop))
    assert writer.reply == expected and not isinstance(writer.reply, CutReply)
    assert next(filter(None, pieces)) == "图"
    assert (writer.ids[-1] == model.end) == (stop == "Ex")


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"temperature": 1, "top_k": 2}, [5 / 8, 3 / 8, 0]),
        ({"temperature": 1, "top_p": 0.7}, [5 / 8, 3 / 8, 0]),
        ({"temperature": 1e-300}, [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(settings, shares):
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    writer = Writer([], Decoding(1000, seed=-1, **settings), Vocabulary(None, (), str))
    for writer.fed in range(1000):
        writer.advance(logits, [0])
    counts = Counter(writer.ids)
    assert [counts[token] / 1000 for token in range(3)] == pytest.approx(shares, abs=0.04)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 8, 1, 2, 3], [6, 7, 8]),
        ([1, 2, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([1, 2, 3, 1, 2], []),
        ([1], []),
    ],
)
def test_a_draft_copies_what_followed_the_longest_match(text, expected):
    assert draft(np.array(text)) == expected


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_new_tokens": 0},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": True},
        {"seed": "1"},
        {"stop": [""]},
        {"schema": "{}"},
        {"stop": "}", "schema": {}},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        Decoding(**wrong)
