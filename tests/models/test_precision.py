"""Answering in bf16 and in int8."""

import os

import pytest
import torch
from torch import nn

import mmicl
from helpers import image
from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.episodes.replies import Decoding
from mmicl.io.errors import UserError
from mmicl.models import hardware
from mmicl.models.int8 import Int8Linear
from mmicl.models.running import int8_pool
from mmicl.models.running.loop import Feed
from mmicl.models.running.pool import Pool
from tiny_models import CHAT_PRESETS, saved_model

SHOWN_IMAGE, ASKED_IMAGE = Image("roundedfig"), Image("roundedyak")  # Keys of their own.
SHOWN = (Role("user"), SHOWN_IMAGE, "What is it? " * 30, Role("assistant"), "A fig", Role("user"))
PROMPTS = [Prompt((*SHOWN, ASKED_IMAGE, "And this?")), Prompt((*SHOWN, "No image."))]
CANDIDATES = [["a goat", "no"], ["fig", "a yak"]]


def pictures(digest):
    return image(digest, (56, 56))


def error(values, expected):
    return float(((values - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@torch.no_grad()
def test_huge_channels_and_huge_tokens_leave_the_others_their_precision():
    torch.manual_seed(0)
    plain, inputs = nn.Linear(192, 80), torch.randn(2, 5, 192)
    inputs[..., 7] *= 100  # Rounded beside this channel, the others would be a tenth off or more.
    plain.weight[:, 7] = 0
    inputs[0, 0] *= 1000
    inputs[1, 4] = 0
    layer = Int8Linear(plain)
    assert error(layer(inputs), plain(inputs)) < 0.15
    assert error(layer(inputs[:, 1:2]), layer(inputs)[:, 1:2]) < 1e-6


@torch.no_grad()
def test_the_largest_products_do_not_overflow():
    plain, inputs = nn.Linear(64, 8, bias=False), torch.zeros(3, 64)
    plain.weight.zero_()[:, 0] = inputs[:, 0] = 1  # Rotated, every number is the largest.
    assert error(Int8Linear(plain)(inputs), torch.ones(3, 8)) < 0.01


@pytest.mark.parametrize("name", ["instructblip", "blip2", "llava", "qwen2", *CHAT_PRESETS])
def test_int8_scores_are_close_to_those_in_fp32(name, models):
    folder = saved_model(name, models)
    settings = {"max_tokens": 1900} if "blip" in name else {}
    exact, rounded = (mmicl.load(folder, precision=p, **settings) for p in ("fp32", "int8"))
    prompts = [Prompt((SHOWN_IMAGE, "This?"))] * 2 if "blip" in name else PROMPTS
    expected, scores = (
        torch.tensor(model.score_prompts(prompts, CANDIDATES, pictures))
        for model in (exact, rounded)
    )
    assert 0 < error(scores, expected) < 0.02
    assert nn.Linear not in map(type, rounded.backbone.modules())
    assert (rounded.settings["precision"], rounded.parameters) == ("int8", exact.parameters)
    assert rounded.fingerprint != exact.fingerprint
    caches = {model.features.encoder.stages[-1].fingerprint for model in (exact, rounded)}
    assert len(caches) == (1 if "blip" in name else 2)  # A BLIP model's images stay in fp32.


def test_a_model_that_runs_from_pixels_takes_int8(models):
    folder = saved_model("llava", models)
    expected, scores = (
        torch.tensor(
            mmicl.load(folder, precision=p, family="stock").score_prompts(
                PROMPTS, CANDIDATES, pictures
            )
        )
        for p in ("fp32", "int8")
    )
    assert 1e-5 < error(scores, expected) < 0.02


def test_int8_is_refused_where_it_cannot_run(models, monkeypatch):
    folder = saved_model("llava", models)
    with pytest.raises(UserError, match="Leave out precision=int8"):
        mmicl.load(folder, precision="int8", quantization="nf4")
    with pytest.raises(UserError, match="Use auto, bf16, fp32 or int8"):
        mmicl.load(folder, precision="int4")
    monkeypatch.setattr(hardware, "choose_device", lambda _: torch.device("cuda"))
    with pytest.raises(UserError, match="Set device=cpu"):
        mmicl.load(folder, precision="int8")


def test_a_cpu_with_bf16_answers_in_it_and_keeps_fp32_answers_apart(
    cli, classes, trained, tmp_path, monkeypatch
):
    words = ["eval", "fewshot", "--model", trained, "--data", classes, "--limit", 2]
    words += ["shots=1", "ways=2", "training_images=keep", "--out"]
    cli(*words, tmp_path / "old")
    monkeypatch.setattr(hardware, "has_native_bf16", lambda _: True)
    assert mmicl.load(trained).settings["precision"] == "bf16"
    (tmp_path / "old" / "results.json").unlink()  # As if it had been interrupted.
    saved = sorted((tmp_path / "old" / "answers").rglob("*"))
    assert "a different evaluation" in cli(*words, tmp_path / "old", status=2).err
    cli(*words, tmp_path / "old", "precision=fp32")
    assert sorted((tmp_path / "old" / "answers").rglob("*")) == saved


@pytest.fixture
def graph_passes(monkeypatch):
    """The size of each pass through the graph. Rows outgrow their room every few tokens."""
    sizes, run = [], int8_pool.Int8Pool._pass

    def counted(pool, session, feed, embeddings):
        sizes.append(feed.size)
        return run(pool, session, feed, embeddings)

    monkeypatch.setattr(int8_pool.Int8Pool, "_pass", counted)
    monkeypatch.setattr(int8_pool, "ROOM", 2)
    return sizes


@pytest.mark.parametrize("name", ["llava", "qwen2", *CHAT_PRESETS])
@torch.no_grad()
def test_the_graph_gives_the_logits_of_the_stock_layers(name, models, graph_passes, monkeypatch):
    """Rows share a prefix, take back a draft, and move between the graph and torch."""
    predictor = mmicl.load(saved_model(name, models), precision="int8")
    backbone = predictor.backbone
    if name in ("gemma3", "qwen3.5"):
        assert predictor.generate_prompts(PROMPTS, pictures, 3) and not graph_passes
        return
    prompts = backbone.embed(predictor.features.inputs(PROMPTS, backbone.tokens, pictures))
    cut = prompts[0].starts[-1] - 5
    passes = [(2, 0, 1, 1), (2, 1, 4, 3), (0, 3, 1, 1), (2, 4, 5, 1), (2, 9, 1, 1)]

    def logits(pool):
        past = backbone.decoder.start(prompts[0].before(cut))
        pool.read([0, 1], [prompt.after(cut) for prompt in prompts], past)
        for most_in_turn, *feed in passes:
            monkeypatch.setattr(int8_pool, "MOST_IN_TURN", most_in_turn)
            yield pool.step([Feed(0, *feed), Feed(1, *feed)], torch.arange(2 * feed[1]) + 40)
        pool.keep([])

    threads = torch.get_num_threads()
    expected = torch.cat([*logits(Pool(backbone.decoder))])
    assert error(torch.cat([*logits(backbone.batch())]), expected) < 0.02
    assert graph_passes == [1, 1, 4, 4, 5, 5, 1, 1]
    assert torch.get_num_threads() == threads


def test_a_failed_reply_gives_torch_its_threads_back(models, graph_passes, monkeypatch):
    def fail_after_a_pass(_row, _text):
        if graph_passes:
            raise KeyboardInterrupt
        return True

    counts = [3]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    predictor = mmicl.load(saved_model("llava", models), precision="int8")
    with pytest.raises(KeyboardInterrupt):
        predictor.reply(PROMPTS[:1], pictures, [Decoding()], fail_after_a_pass)
    assert counts == [3, 1, 3]
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
