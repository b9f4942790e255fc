"""Chat models as users meet them: formats, shared demonstrations, 4 bits, and what is refused."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf

import mmicl
from fakes import Fake, evaluated
from helpers import image, question_rows, save_table
from jobs import StopAfter, assert_same_run, run, settings
from mmicl.episodes.formats import Format, family_wording
from mmicl.episodes.prompt import Image, Prompt
from mmicl.episodes.records import Episode, ImageRef, Sample
from mmicl.episodes.templates import builtin_templates
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import load_image
from mmicl.models.chat.families import Gemma
from mmicl.models.hub import fetch_folder
from mmicl.models.loading import build_model
from mmicl.models.running import decoder
from mmicl.predictors.stock import StockPredictor
from mmicl_eval.benchmarks.scoring import read_predictions
from stock_loop import Stock, processor_of
from tiny_models import THINKING, family_config, saved_model

ASKED = [["What is", image(1), "?"]], [["a fig", "no"]]
CHAT = [("user", "What is", image(1), "?")]


@pytest.fixture
def llava(models):
    return saved_model("llava", models)


@pytest.fixture
def table(tmp_path):
    rows = [row | {"options": "a0|a1|a2", "split": "test"} for row in question_rows(24)]
    for row in rows[12:]:
        row["split"] = "train"
    return save_table(tmp_path / "t.csv", rows)


@pytest.fixture
def prefixes(monkeypatch):
    """The length of each prefix that is read."""
    read, start = [], decoder.Decoder.start

    def counted(self, prefix):
        read.append(len(prefix.ids))
        return start(self, prefix)

    monkeypatch.setattr(decoder.Decoder, "start", counted)
    return read


def predictions(cli, out, benchmark, model, data, *more):
    cli("eval", benchmark, "--model", model, "--data", data, "--out", out, *more)
    return read_predictions(next((out / "predictions").iterdir()))[1]


def test_with_no_settings_it_is_asked_in_its_own_words_and_the_prompt_is_saved(
    cli, models, table, tmp_path
):
    folder = saved_model("smolvlm", models)
    prediction = predictions(cli, tmp_path / "e", "table", folder, table)[0]
    text = (
        f"Question: {prediction.question}\nChoices:\nA. a0\nB. a1\nC. a2\nAnswer with the letter."
    )
    assert prediction.prompt == f"<|start|>user\n<image>{text}<|end|>\n<|start|>assistant\n"
    assert prediction.candidates == ["a0", "a1", "a2"]
    shown = load_image(table.parent / question_rows(1)[0]["image"])
    stock = Stock(folder, do_image_splitting=False)
    expected = [stock.score([("user", shown, text)], f"Answer: {letter}") for letter in "ABC"]
    assert prediction.scores == pytest.approx(expected, abs=1e-4)


def test_a_reply_is_read_by_its_letter_even_where_the_options_are_letters(tmp_path):
    rows = [row | {"options": "B|A", "answer": "A"} for row in question_rows(2)]
    model, table = Fake(lambda *_: "Answer: B"), save_table(tmp_path / "t.csv", rows)
    model.format = Format(True, family_wording("smolvlm"))
    results = evaluated("table", table, model, tmp_path / "a", answer_by="generation")
    assert results["metrics"] == {"accuracy": 100}
    evaluated("table", table, model, tmp_path / "b", letters=False)
    assert model.asked[-1].text == "User: 图Q1? option 0: B. option 1: A. Answer:"


def test_calibrating_empties_the_question_and_keeps_the_options(table, tmp_path):
    model = Fake(lambda _, candidates: candidates[0])
    model.format = Format(True, family_wording("smolvlm"))
    evaluated("table", table, model, tmp_path / "a", calibrate=True)
    assert "Question: N/A\nChoices:\nA. a0\nB. a1\nC. a2\n" in model.asked[1].text


def test_a_block_reads_its_demonstrations_once(cli, llava, table, tmp_path, prefixes):
    mmicl.load(llava)  # The probe reads a prefix of its own.
    prefixes.clear()
    shared = predictions(cli, tmp_path / "e", "table", llava, table, "--shots", 3, "block=6")
    draws = {(p.draw, tuple(p.demonstrations)) for p in shared}
    assert len(draws) == len({draw for draw, _ in draws}) == len(prefixes) == 2
    more = "--shots", 3, "block=6", "model.family=stock"
    theirs = predictions(cli, tmp_path / "s", "table", llava, table, *more)
    for ours, other in zip(shared, theirs, strict=True):
        assert ours.scores == pytest.approx(other.scores, abs=1e-4)


def test_audits_change_a_blocks_demonstrations_once(cli, llava, classes, tmp_path):
    words = "--model", llava, "--data", classes, "--limit", 12, "--out", tmp_path
    cli("audit", "demos", "fewshot", *words, "split=all", "ways=3", "block=6")
    for name in ("standard", "shuffled_labels", "shuffled_images", "reordered"):
        saved = read_predictions(tmp_path / "predictions" / f"{name}.jsonl")[1]
        assert len({(p.prompt, *p.images[:-1]) for p in saved}) == 2
        assert not any(p.images[-1] in p.images[:-1] for p in saved)


def test_hundreds_of_shared_examples_are_read_once(llava, prefixes, monkeypatch):
    monkeypatch.setattr("mmicl.predictors.backbone.PROMPTS_AT_ONCE", 3)
    model = mmicl.load(llava, max_tokens=30000)
    prefixes.clear()
    examples = [part for n in range(200) for part in (image(n), f"c{n % 2}")]
    scores = model.score([[*examples, image(n)] for n in range(300, 307)], [["c0", "c1"]] * 7)
    assert len(set(map(tuple, scores))) == 7
    assert len(prefixes) == 1 and prefixes[0] > 200 * 16  # An image takes 16 tokens.


def test_inspect_prints_what_the_model_reads(cli, llava, data):
    words = "inspect", data, "--model", llava, "episodes=20", "loss_on=all"
    prompts = json.loads(cli(*words, "--json").out)["prompts"]
    longest = max(prompts, key=lambda prompt: prompt["tokens"])
    assert len(longest["loss"]) == 3 and set(longest["loss"]) <= {f"{x}<|end|>" for x in "ABC"}
    assert f"<|start|>assistant\n⟦{longest['loss'][0]}⟧\n<|start|>user\n" in cli(*words).out
    assert "<image>×16" in cli(*words).out
    assert "image 0 is<image0><image>×2" in cli(
        "inspect", data, "--model", "tiny", "episodes=9"
    ).out.replace("is <", "is<")


@pytest.mark.parametrize("name", ["qwen3.5", "always thinks"])
def test_a_thinking_template_answers_at_once_unless_asked(name, models, tmp_path):
    folder = shutil.copytree(saved_model("qwen3.5", models), tmp_path / "model")
    if name == "always thinks":
        text = (folder / "chat_template.jinja").read_text()
        assert THINKING.split("PICTURE")[1] in text
        (folder / "chat_template.jinja").write_text(text.replace("enable_thinking is false", "0"))
    quick, slow, prompt = mmicl.load(folder), mmicl.load(folder, think=True), Prompt(("Hi",))
    assert quick.prompt_text(prompt).endswith("assistant\n<think>\n\n</think>\n\n")
    assert slow.prompt_text(prompt).endswith("assistant\n<think>\n")
    assert slow.generate([["Hi"]], max_new_tokens=2)[0].startswith("<think>")
    with pytest.raises(UserError, match="can only generate"):
        slow.score([["Hi"]], [["no"]])


def test_a_checkpoint_keeps_its_format(world, data, llava, tmp_path):
    given = f"model.pretrained={llava}", "steps=1", "model.system=Be brief."
    turns = mmicl.load(run(world, data, tmp_path / "a", *given, config="lora"))
    flat = mmicl.load(run(world, data, tmp_path / "b", *given, "model.format=mic", config="lora"))
    bank = ImageBank()
    sample = Sample("s", "classification", (ImageRef(bank.add(image(1))),), answers=("x",))
    episode = Episode(sample, (sample,), builtin_templates()["classification"][0])
    in_turns, in_one = (
        model.prompt_text(model.fitted(episode, bank)[1]) for model in (turns, flat)
    )
    assert in_turns.count("<|start|>") == 5
    assert in_one.startswith("<|start|>user\nBe brief.\n\nimage 0 is <image>")


def test_qlora_trains_resumes_evaluates_and_exports(cli, world, data, models, tmp_path):
    folder = saved_model("qwen3-vl", models)
    more = f"model.pretrained={folder}", "optimizer.lr=0.02", "trainable=lora,projection"
    whole = run(world, data, tmp_path / "whole", *more, config="qlora")
    with pytest.raises(SystemExit):
        run(world, data, tmp_path / "two", *more, config="qlora", stop=StopAfter(2))
    assert_same_run(run(world, data, tmp_path / "two", *more, config="qlora"), whole)

    model = mmicl.load(whole)
    packed = [name for name, p in model.backbone.named_parameters() if p.dtype == torch.uint8]
    assert len(packed) == 14 and all(".layers." in name for name in packed)
    scores = pytest.approx(model.score(*ASKED)[0], abs=1e-4)
    cli("export", whole, "--out", tmp_path / "full")
    assert [Stock(tmp_path / "full").score(CHAT, text) for text in ASKED[1][0]] == scores
    cli("export", whole, "--out", adapter := tmp_path / "adapter", "--form", "adapter")
    skipped = ["model.visual", "lm_head"]
    bits = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped
    )
    base = hf.AutoModelForImageTextToText.from_pretrained(
        folder, quantization_config=bits, device_map="cpu"
    )
    for module in base.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel computes in bf16.
    tuned = Stock(
        None, processor_of(adapter, folder), peft.PeftModel.from_pretrained(base, adapter)
    )
    assert [tuned.score(CHAT, text) for text in ASKED[1][0]] == scores


def test_an_adapters_card_runs_in_stock_transformers(
    cli, world, data, models, tmp_path, monkeypatch
):
    folder = saved_model("smolvlm", models)
    more = f"model.pretrained={folder}", "steps=1", "model.max_pixels=256"
    cli(
        "export",
        run(world, data, tmp_path / "run", *more, config="lora"),
        "--out",
        tmp_path / "a",
        "--form",
        "adapter",
    )
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "query"):
        image(name, (200, 300)).save(f"{name}.jpg")
    code = Path("a/README.md").read_text().split("```python\n")[1].split("```")[0]
    exec(
        code.replace('name = "."', 'name = "a"').replace('"smolvlm"', repr(str(folder))), card := {}
    )
    assert card["inputs"]["pixel_values"].shape == (1, 3, 3, 16, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_model_that_we_run_wrongly_is_refused_in_every_precision(
    dtype, models, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("MMICL_CACHE", str(tmp_path))
    monkeypatch.setattr(Gemma, "two_way", lambda *_: False)
    config = family_config("llava", models, pretrained=str(saved_model("gemma3", models)))
    with pytest.raises(UserError, match=r"can be evaluated, but not trained: .* off by"):
        build_model(config, dtype)
    model = mmicl.load(config.pretrained, system="Be brief.", max_tokens=70)
    assert isinstance(model, StockPredictor) and "from pixels" in capfd.readouterr().err
    assert model.format.system == "Be brief."
    with pytest.raises(UserError, match="more tokens"):
        model.generate([["word " * 20]])


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "smolvlm2"])
def test_a_dry_run_needs_no_weights(cli, name, models, data, tmp_path):
    ignored = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(saved_model(name, models), tmp_path / "model", ignore=ignored)
    words = settings(
        data, tmp_path / "run", f"model.pretrained={folder}", "trainable=lora,projection"
    )
    assert "projection" in cli("train", "--dry-run", "--config", "qlora", *words).out


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"max_pixels": 100}, "needs 1024"),
        ("qwen3-vl", {"tiling": True}, "no model.tiling"),
        ("llava", {"max_pixels": 4096}, "not known for llava"),
        ("llava", {"think": True}, "has no thinking"),
        ("llava", {"wording": {"short": {"ask": "{query}"}}}, "unknown field"),
        ("blip2", {"format": "chat"}, "is for chat models"),
    ],
)
def test_a_setting_that_a_model_cannot_honour_is_refused(name, changes, message, models):
    with pytest.raises(UserError, match=message):
        mmicl.load(saved_model(name, models), **changes)


def test_images_keep_their_shape_under_the_budget(models):
    model = mmicl.load(saved_model("qwen3-vl", models), max_pixels=9 * 28**2)
    model.measure(["wide"], lambda _: image(1, (800, 400)))
    assert model.backbone.tokens.layouts(Prompt((Image("wide"),)))[0].grid == (1, 4, 8)


def test_loss_on_every_answer_needs_turns(world, data, tmp_path):
    with pytest.raises(UserError, match="loss_on=all needs"):
        run(world, data, tmp_path, "loss_on=all")


def test_a_second_model_is_refused(cli, table, tmp_path):
    words = "--model", "a", "--model", "b", "--data", table, "--out", tmp_path / "e"
    assert "given 2 times (a, b)" in cli("eval", "table", *words, status=2).err


def test_a_model_that_is_partly_in_the_cache_is_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    name, wanted = "facebook/dinov2-small", ["*.json"]
    first = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
    assert [path.name for path in first.iterdir()] == ["config.json"]
    assert fetch_folder(name, patterns=wanted) == first
    assert (first / "preprocessor_config.json").is_file()
