"""Every family of chat models, run our way, equals stock transformers from pixels."""

import json
import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch

import mmicl
from helpers import image
from jobs import ROOT, log_of, run, settings, weights_of
from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.config import resolve
from mmicl.models.features import FeatureStore
from mmicl.models.loading import build_model
from mmicl.models.running import decoder
from mmicl.release.export import export
from stock_loop import Stock, processor_of
from tiny_models import CHAT_PRESETS, saved_model

CPU = torch.device("cpu")
SIZES = {"a": (60, 170), "b": (200, 90), "c": (56, 56), "d": (120, 100)}
IMAGES = {name: image(name, size) for name, size in SIZES.items()}
A, B, C, D = map(Image, SIZES)
SHOWN = [
    ("system", "Be brief."),
    ("user", A, "What is it?"),
    ("assistant", "a fig"),
    ("user", "And ", B, " beside ", C, "?"),
    ("assistant", "two yaks"),
]
CHATS = [
    [*SHOWN, ("user", D, "This?")],
    [*SHOWN, ("user", C)],
    [*SHOWN, ("user", "With no image, and at greater length?")],
    [*SHOWN, ("user", D, "That?")],
    [("user", "Only ", B, " here.")],
    [("user", "Hi")],
]
ANSWERS = [["yes", "a goat", "no"], ["x", "y"], ["fig"], ["a", "bc"], ["fig", "yak"], ["at length"]]
PROMPTS = [Prompt(tuple(s for role, *parts in c for s in (Role(role), *parts))) for c in CHATS]
# What a user of stock transformers passes to turn tiling off, and on.
UNTILED = {"smolvlm": {"do_image_splitting": False}, "internvl": {"crop_to_patches": False}}
UNTILED["smolvlm2"] = UNTILED["smolvlm"]
SHARDED = ("qwen3-vl", "llava-onevision")
BUDGETS = {"qwen": 84**2, "smol": 16**2, "llav": 3 * 32**2}


def with_pixels(chat):
    return [[IMAGES[p.hash] if isinstance(p, Image) else p for p in turn] for turn in chat]


def scores_of(stock, chats=CHATS, answers=ANSWERS):
    pairs = zip(chats, answers, strict=False)
    return [stock.score(with_pixels(chat), text) for chat, row in pairs for text in row]


def our_scores(predictor, prompts=PROMPTS, answers=ANSWERS):
    rows = predictor.score_prompts(prompts, answers[: len(prompts)], IMAGES.get)
    return [score for row in rows for score in row]


def close(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module", params=CHAT_PRESETS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, models):
    return saved_model(family, models)


@pytest.fixture(scope="module")
def stock(family, folder):
    return Stock(folder, **UNTILED.get(family, {}))


@pytest.fixture(scope="module")
def expected(stock):
    return scores_of(stock)


@pytest.fixture
def predictor(folder):
    return mmicl.load(folder, precision="fp32")


def test_it_has_a_preset_and_a_projection(family, predictor):
    assert "/" in resolve(family, "model")["pretrained"]
    assert "projection" in predictor.backbone.image_groups


@pytest.mark.cuda
def test_scores_from_the_cache(folder, predictor, expected):
    assert our_scores(predictor) == close(expected)
    again = mmicl.load(folder, precision="fp32")
    assert our_scores(again) == close(expected)
    assert again.features.encoded == 0


@pytest.mark.cuda
def test_packed_scores(family, folder, expected, capfd):
    predictor = mmicl.load(folder, precision="fp32")
    assert ("Packing is off" in capfd.readouterr().err) == (family == "qwen3.5")
    backbone, tokens = predictor.backbone, predictor.backbone.tokens
    inputs = predictor.features.inputs(PROMPTS, tokens, IMAGES.get)
    answers = [[tokens.answer_ids(text) for text in row] for row in ANSWERS]
    rows = backbone(replace(inputs, rows=[[4, 0, 5], [2, 1, 3]]), answers).tolist()
    assert [s for row, own in zip(rows, ANSWERS, strict=True) for s in row[: len(own)]] == close(
        expected
    )
    assert backbone.decoder.packs == (family != "qwen3.5")


@pytest.mark.cuda
def test_scores_and_replies_after_a_shared_prefix(predictor, stock, expected, monkeypatch):
    read, start = [], decoder.Decoder.start
    monkeypatch.setattr(decoder, "PREFIX_CHUNK", 30)
    monkeypatch.setattr(decoder.Decoder, "start", lambda *given: read.append(1) or start(*given))
    assert our_scores(predictor, PROMPTS[:4]) == close(expected[:8])
    replies = predictor.generate_prompts(PROMPTS, IMAGES.get, 5)
    assert replies == [stock.reply(with_pixels(chat), 5) for chat in CHATS]
    assert len(read) == 1


def test_the_supervised_tokens_spell_the_answers_and_get_stocks_loss(predictor, stock):
    backbone, tokens = predictor.backbone, predictor.backbone.tokens
    tokens = tokens.for_training("all")
    inputs = predictor.features.inputs(PROMPTS[:1], tokens, IMAGES.get)
    places, answer = tokens.answer_places(PROMPTS[0]), tokens.answer_ids("no")
    spelt = tokens.tokenizer.decode([inputs.prompts[0][place] for place in places] + answer)
    assert spelt == "a fig<|end|>two yaks<|end|>no<|end|>"
    block = "<think>\n\n</think>\n\n" if "think" in stock.processor.chat_template else ""
    chat = [(r, block + p[0]) if r == "assistant" else (r, *p) for r, *p in CHATS[0]]
    theirs = stock.inputs(with_pixels(chat), "no<|end|>")
    labels = torch.full_like(theirs["input_ids"], -100)
    chosen = [*places, -3, -2, -1]
    labels[0, chosen] = theirs["input_ids"][0, chosen]
    ours = backbone(replace(inputs, supervised=[places]), [[answer]])
    assert -ours.item() / len(chosen) == close(stock.model(**theirs, labels=labels).loss.item())


def test_scores_while_the_projection_trains(predictor, expected):
    backbone = build_model(predictor.backbone.config, torch.float32).backbone.eval()
    store, tokens = (
        FeatureStore(backbone.freeze(["projection"], CPU, torch.float32)),
        backbone.tokens,
    )
    scores = [
        backbone(store.inputs([prompt], tokens, IMAGES.get), [[*map(tokens.answer_ids, row)]])[0]
        for prompt, row in zip(PROMPTS, ANSWERS, strict=True)
    ]
    assert torch.cat(scores).tolist() == close(expected)
    assert scores[-1].requires_grad  # Without images too, so that all ranks run the same modules.


@pytest.fixture(scope="module")
def launched(models, data, tmp_path_factory):
    """A step of each family on two ranks, where some micro-batches have no image."""
    root, jobs = tmp_path_factory.mktemp("launched"), []
    for name in sorted(CHAT_PRESETS, key=SHARDED.__contains__):
        words = [f"model.pretrained={saved_model(name, models)}", "steps=1", "loss_on=all"]
        words += ["trainable=lora,projection", "optimizer.lr=0.02", "optimizer.warmup=0"]
        words += [f"model.max_pixels={n}" for start, n in BUDGETS.items() if name.startswith(start)]
        if name in SHARDED:
            words += ["deepspeed=zero3", "micro_batch_size=1"]
        jobs.append(["lora", *settings(data, root / name, "batch_size=12", *words)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support"), prepend=":")
        launcher = [sys.executable, "-m", "mmicl.training.ranks.launch", "2"]
        subprocess.run([*launcher, "launched", json.dumps(jobs)], check=True)
    return root


def test_a_step_through_the_launcher_and_both_exports(family, folder, launched, tmp_path):
    out = launched / family
    assert log_of(out, "grad_norm")[0] > 0
    assert any(t.abs().max() > 0 for name, t in weights_of(out).items() if "lora_B" in name)
    trained = our_scores(mmicl.load(out))

    export(out, tmp_path / "full")
    exported = Stock(tmp_path / "full")
    assert scores_of(exported) == close(trained)
    assert our_scores(mmicl.load(tmp_path / "full")) == close(trained)

    export(out, adapter := tmp_path / "adapter", "adapter")
    base = type(exported.model).from_pretrained(folder, config=exported.model.config)
    before = scores_of(Stock(None, exported.processor, base))
    tuned = Stock(
        None, processor_of(adapter, folder), peft.PeftModel.from_pretrained(base, adapter)
    )
    assert scores_of(tuned) == close(trained)
    assert before != close(trained)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("smolvlm", {"do_image_splitting": True}),
        ("smolvlm2", {"do_image_splitting": True}),
        ("internvl", {"crop_to_patches": True}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ],
)
def test_tiling_is_a_setting_that_the_saved_processor_keeps(name, theirs, models, tmp_path):
    folder = saved_model(name, models)
    small = {key: value for key, value in theirs.items() if "crop_size" in key}
    tiled = mmicl.load(folder, tiling=True, processor=small)
    expected = scores_of(stock := Stock(folder, **theirs))
    assert our_scores(tiled) == close(expected)
    assert expected != close(our_scores(mmicl.load(folder)))
    tiled.backbone.save_processor(tmp_path)
    assert scores_of(Stock(None, processor_of(tmp_path, folder), stock.model)) == close(expected)


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_real_weights(name):
    predictor = mmicl.load(name := f"HuggingFaceTB/{name}", max_pixels=128**2)
    stock = Stock(name, end="<end_of_utterance>", space=" ", do_image_splitting=False)
    stock.settings |= {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}
    stock.processor.image_seq_len, predictor._budget = 4, 512
    assert our_scores(predictor, PROMPTS[:3]) == pytest.approx(
        scores_of(stock, CHATS[:3]), abs=1e-4
    )
    assert predictor._kept


def test_loss_on_every_answer_counts_the_demonstrations(world, data, models, tmp_path):
    model = f"model.pretrained={saved_model('llava', models)}"
    counts = [
        sum(
            log_of(
                run(world, data, tmp_path / which, model, f"loss_on={which}", config="lora"),
                "target_tokens",
            )
        )
        for which in ("last", "all")
    ]
    assert counts[1] > counts[0]
