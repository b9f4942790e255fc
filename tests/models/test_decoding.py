"""The decoding loop with every family: drafts, schemas, sampling and listeners."""

import json
from dataclasses import replace

import pytest
import torch

from helpers import image
from mmicl.episodes.prompt import Image, Prompt
from mmicl.episodes.replies import CutReply, Decoding
from mmicl.models.config import ModelConfig
from mmicl.models.running import drafts, loop, pool
from mmicl.predictors.backbone import BackbonePredictor
from mmicl.predictors.stock import StockPredictor
from tiny_models import CHAT_PRESETS, FAMILIES, family_config, saved_model

CPU = torch.device("cpu")
PROMPTS = [
    Prompt((Image("fig"), ' is {"shop": "Fig and Yak", "paid": true}. ', Image("yak"), " is")),
    Prompt(("Hi",)),
    Prompt((Image("yak"), "What is it?")),
]
SCHEMA = {
    "type": "object",
    "properties": {"shop": {"type": "string"}, "paid": {"type": "boolean"}},
    "required": ["shop", "paid"],
    "additionalProperties": False,
}
IN_STEP = ("t5", "instruction", "qwen3.5")


def pictures(digest):
    return image(digest, (56, 56))


def load(family, models):
    if family in FAMILIES:
        config = family_config(family, models)
    else:
        config = ModelConfig(pretrained=str(saved_model(family, models)))
    return BackbonePredictor.load(config, None, CPU, torch.float32)


@pytest.fixture(scope="module", params=[*FAMILIES, *CHAT_PRESETS])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def predictor(family, models):
    return load(family, models)


@pytest.fixture(scope="module")
def llava(models):
    return load("llava", models)


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass."""
    sizes = []
    for kind in (pool.Pool, loop.InStep):

        def counted(batch, feeds, ids, step=kind.step):
            sizes.append(len(feeds))
            return step(batch, feeds, ids)

        monkeypatch.setattr(kind, "step", counted)
    return sizes


def test_drafts_leave_greedy_replies_the_same(family, predictor, passes, monkeypatch):
    tokens = predictor.backbone.tokens
    monkeypatch.setattr(tokens, "decode", json.dumps)
    monkeypatch.setattr(tokens, "stop_ids", frozenset())
    monkeypatch.setattr(drafts, "draft", lambda _: [])
    plain = predictor.generate_prompts(PROMPTS, pictures, 10)
    texts = [
        [token for token in tokens.prompt_ids(prompt) if token != tokens.slot_id] + json.loads(ids)
        for prompt, ids in zip(PROMPTS, plain, strict=True)
    ]

    def wrong_after_a_few(text):
        rest = next(ids[len(text) :] for ids in texts if ids[: len(text)] == text.tolist())
        return [*rest[: 1 + len(text) % 3], 5, 6]

    monkeypatch.setattr(drafts, "draft", wrong_after_a_few)
    without = len(passes)
    assert predictor.generate_prompts(PROMPTS, pictures, 10) == plain
    assert (len(passes) - without < without) != (family in IN_STEP)


def test_a_schema_is_followed(predictor):
    decoding = Decoding(36, schema=SCHEMA)
    assert predictor.follows_schemas
    for reply in predictor.reply(PROMPTS, pictures, [decoding] * 3):
        fields = json.loads(reply)
        assert [*map(type, fields.values())] == [str, bool] and [*fields] == ["shop", "paid"]
        assert reply.startswith('{"shop": "') and reply.usage.reply_tokens <= 36


def test_forced_tokens_take_no_pass(llava, passes):
    schema = SCHEMA | {"properties": {"shop": {"const": "Fig"}, "paid": {"type": "boolean"}}}
    (reply,) = llava.reply(PROMPTS[:1], pictures, [Decoding(64, schema=schema)])
    assert json.loads(reply)["shop"] == "Fig" and not isinstance(reply, CutReply)
    assert passes == [1]


def test_unlike_requests_reply_in_a_batch_as_alone_and_as_stock(llava, models):
    sampled = Decoding(12, temperature=1.5, top_p=0.9, top_k=50, seed=7)
    decodings = [replace(sampled, schema=SCHEMA, max_new_tokens=40), sampled, Decoding(7)]
    heard = ["", "", ""]

    def listener(row, text):
        heard[row] += text
        return True

    together = llava.reply(PROMPTS, pictures, decodings, listener)
    pairs = zip(PROMPTS, decodings, strict=True)
    assert together == heard == [llava.reply([p], pictures, [d])[0] for p, d in pairs]
    stock = StockPredictor(family_config("llava", models), CPU, torch.float32)
    assert stock.reply(PROMPTS, pictures, decodings) == together
    assert llava.reply(PROMPTS[1:2], pictures, [replace(sampled, seed=8)]) != together[1:2]


def test_a_cancelled_row_leaves_the_batch(llava, passes, monkeypatch):
    monkeypatch.setattr(drafts, "draft", lambda _: [])
    monkeypatch.setattr(llava.backbone.tokens, "stop_ids", frozenset())
    replies = llava.reply(
        PROMPTS, pictures, [Decoding(6)] * 3, lambda row, _: row or len(passes) < 2
    )
    assert passes == [3, 3, 2, 2, 2]
    assert [reply.usage.reply_tokens for reply in replies] == [3, 6, 6]


def test_long_prompts_are_read_apart_and_decoded_together(llava, passes, monkeypatch):
    monkeypatch.setattr(llava, "_budget", 64)
    monkeypatch.setattr(llava.backbone.tokens, "stop_ids", frozenset())
    prompts = [Prompt((letter * 40,)) for letter in "abcde"]
    llava.generate_prompts(prompts, pictures, 2)
    assert passes == [5]
    monkeypatch.setattr(pool, "CPU_BYTES", 1)
    llava.generate_prompts(prompts, pictures, 2)
    assert passes == [5, 1, 1, 1, 1, 1]


def test_log_probabilities_are_the_scores_of_single_tokens(llava):
    (reply,) = llava.reply(PROMPTS[:1], pictures, [Decoding(5, logprobs=3)])
    tokens = llava.backbone.tokens
    inputs = llava.features.inputs(PROMPTS[:1], tokens, pictures)
    (first,) = llava.backbone(inputs, [[[n] for n in range(len(tokens.tokenizer))]])
    expected = first.topk(3).values.tolist()
    assert [score for _, score in reply.logprobs[0].likeliest] == pytest.approx(expected, abs=1e-4)
    assert [choice.logprob for choice in reply.logprobs] == [
        choice.likeliest[0][1] for choice in reply.logprobs
    ]
