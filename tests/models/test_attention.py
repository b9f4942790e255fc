"""Packed rows and shared prefixes give what the stock model gives for each sequence alone."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as hf

from mmicl.episodes.replies import Decoding
from mmicl.models.running import attention_kernels as kernels
from mmicl.models.running import drafts, pool
from mmicl.models.running.attention import PackedRows
from mmicl.models.running.decoder import Decoder, Tokens
from mmicl.models.running.loop import Arrival, write
from mmicl.models.running.segments import NONE
from mmicl.models.running.writer import Vocabulary, Writer
from strict_device import flash_stand_in
from tiny_models import TEXT

MIXED = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {"llama": {}, "mistral": {"sliding_window": 4}, "qwen2": MIXED | {"sliding_window": 4}}
ANSWERS = [[1, 2, 3], [7], [4, 5]]


@pytest.fixture(params=["OneByOne", "Flash"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(kernels, "choose", lambda *_: getattr(kernels, request.param))
    monkeypatch.setattr(kernels, "MOST_COPIED_KEYS", 24)
    monkeypatch.setattr(kernels.varlen, "varlen_attn", flash_stand_in)


@pytest.fixture(params=MODELS)
def model(request):
    torch.manual_seed(0)
    sizes = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = hf.AutoConfig.for_model(request.param, vocab_size=50, **sizes, **MODELS[request.param])
    return hf.AutoModelForCausalLM.from_config(config).eval()


def alone(model, prompt, answer):
    logits = model(torch.cat([prompt, torch.tensor(answer)])[None]).logits[0]
    return logits[len(prompt) - 1 :].log_softmax(-1)[range(len(answer)), answer].sum()


def decoder_of(model):
    decoder = Decoder(model, lambda ids, _: {"input_ids": ids}, 0)
    assert decoder.packs
    return decoder


def as_tokens(prompts):
    return [Tokens(prompt, torch.arange(len(prompt))) for prompt in prompts]


@pytest.mark.parametrize("answers", [ANSWERS[:1], ANSWERS])
@pytest.mark.parametrize("rows", [[[0, 1, 2]], [[2], [0, 1]]])
def test_packed_scores_and_gradients_are_those_of_each_alone(model, kernel, rows, answers):
    prompts = [torch.randint(50, (length,)) for length in (9, 1, 6)]
    expected = torch.stack([alone(model, prompt, each) for prompt in prompts for each in answers])
    wanted = torch.autograd.grad(expected.sum(), list(model.parameters()))
    scores = decoder_of(model).read(as_tokens(prompts), [answers] * 3, rows).log_probabilities
    torch.testing.assert_close(scores.flatten(), expected, atol=1e-4, rtol=0)
    gradients = torch.autograd.grad(scores.sum(), list(model.parameters()))
    torch.testing.assert_close(gradients, wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("shared", [0, 7])
@torch.no_grad()
def test_scores_after_a_prefix_are_those_of_each_alone(model, kernel, shared):
    start = torch.randint(50, (7,))
    prompts = [torch.cat([start, torch.randint(50, (length,))]) for length in (5, 1, 3)]
    expected = [float(alone(model, prompt, answer)) for prompt in prompts for answer in ANSWERS]
    decoder, tokens = decoder_of(model), as_tokens(prompts)
    past = decoder.start(tokens[0].before(shared)) if shared else None
    rests = [each.after(shared) for each in tokens]
    scores = decoder.read(rests, [ANSWERS] * 3, [[0, 1, 2]], past).log_probabilities
    assert scores.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_rows_that_join_move_and_draft_reply_as_each_alone(model, kernel, monkeypatch):
    starts = [torch.randint(50, (length,)) for length in (7, 0, 5, 3)]
    groups = [[torch.cat([s, torch.randint(50, (n,))]) for n in (5, 1, 3)] for s in starts]
    prompts = [prompt for group in groups for prompt in group]
    limits = [4 + 3 * (row % 5) for row in range(len(prompts))]
    options = {"do_sample": False, "eos_token_id": None}
    whole = [
        model.generate(prompt[None], max_new_tokens=limit, **options)[0].tolist()
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    stop, rng = whole[1][-4], random.Random(0)
    replies = [ids[len(prompt) :] for ids, prompt in zip(whole, prompts, strict=True)]
    replies = [reply[: [*reply, stop].index(stop) + 1] for reply in replies]

    def partly_right(text):
        rest = next(ids[len(text) :] for ids in whole if ids[: len(text)] == text.tolist())
        return [token if rng.random() < 0.7 else 0 for token in rest[: rng.randrange(6)]]

    monkeypatch.setattr(drafts, "draft", partly_right)
    monkeypatch.setattr(pool, "ROOM", 2)
    monkeypatch.setitem(pool.MOST_ROWS, "cpu", 6)
    decoder, vocabulary = decoder_of(model), Vocabulary(None, {stop}, json.dumps)
    writers = [
        Writer(p.tolist(), Decoding(n), vocabulary) for p, n in zip(prompts, limits, strict=True)
    ]

    def arrivals():
        for number, (start, group) in enumerate(zip(starts, groups, strict=True)):
            tokens, rows = as_tokens(group), range(3 * number, 3 * number + 3)
            past = decoder.start(tokens[0].before(len(start))) if len(start) else None
            rests = [each.after(len(start)) for each in tokens]
            yield Arrival({row: writers[row] for row in rows}, rests, past)

    write(pool.Pool(decoder), arrivals())
    assert [writer.ids for writer in writers] == replies


def check_two_way(window, prefix, device, dtype, tolerance):
    """Two prompts in a row, each with an image whose slots see one another."""
    place = np.array([*range(9), *range(6)]) + prefix
    reach = np.array([NONE] * 2 + [prefix + 5] * 4 + [NONE] * 3 + [prefix + 2] * 3 + [NONE] * 3)
    prompt = np.repeat([0, 1], [9, 6])
    seen = (prompt[:, None] == prompt) & (place <= np.maximum(place, reach)[:, None])
    seen = np.concatenate([np.ones((15, prefix), bool), seen], 1)
    seen &= np.concatenate([np.arange(prefix), place]) > place[:, None] - (window or 99)
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, 4, 15, 16), torch.randn(2, 1, 2, prefix + 15, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, torch.from_numpy(seen), enable_gqa=True
    )
    rows = PackedRows(np.stack([prompt, 0 * prompt, place, reach], 1)[None], 15, prefix)
    parts = (part.to(device, dtype) for part in (query, key, value))
    read = rows.attend(*parts, window, kernels.Options(None, 0.0)).cpu().float()
    torch.testing.assert_close(read, expected.transpose(1, 2), atol=tolerance, rtol=0)


@pytest.mark.parametrize("prefix", [0, 5])
@pytest.mark.parametrize("window", [None, 3])
def test_the_slots_of_an_image_can_see_one_another(kernel, window, prefix):
    check_two_way(window, prefix, "cpu", torch.float32, 1e-5)


@pytest.mark.parametrize("prefix", [0, 5])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.cuda
def test_the_devices_own_kernel_agrees_in_bf16(window, prefix):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    check_two_way(window, prefix, device, torch.bfloat16, 0.05)
