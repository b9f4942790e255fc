"""Model types without a preset train a step, and then equal stock transformers from pixels."""

import json
import re
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch
import transformers as hf
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

import mmicl
from helpers import image
from jobs import ROOT, run, weights_of
from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.errors import UserError
from mmicl.predictors.stock import StockPredictor
from stock_loop import Stock
from tiny_models import CHAT_PRESETS
from tiny_types import NEED_TORCHVISION, TYPES, saved_type

REFUSED = {"ovis2": "visual_indicator_features", "ernie4_5_vl_moe": "off by"}
TRAINED = ["llava", "qwen2", *(name for name in TYPES if name not in REFUSED)]
UNPACKED = ("gemma4_unified", "lfm2_vl", "lfm3_vl", "llama4", "qwen3_5_moe", "qwen4", "qwen4_moe")
SIZES = {"tall": (60, 170), "broad": (200, 90), "square": (56, 56)}
IMAGES = {f"{name}type": image(name, size) for name, size in SIZES.items()}  # Keys of their own.
A, B, C = map(Image, IMAGES)
SHOWN = [("user", "And ", A, " beside ", B, "?"), ("assistant", "two yaks")]
CHATS = [[*SHOWN, ("user", C, "This?")], [*SHOWN, ("user", "No image.")], [("user", B, "This?")]]
ANSWERS = [["a goat", "no"], ["x"], ["fig"]]


def prompt_of(chat):
    return Prompt(tuple(segment for role, *parts in chat for segment in (Role(role), *parts)))


def stock_processor(folder):
    """The stock class, past the two places where it asks for torchvision."""
    named = json.loads((folder / "processor_config.json").read_text()).get("processor_class")
    name = named or PROCESSOR_MAPPING_NAMES[hf.AutoConfig.from_pretrained(folder).model_type]
    if name == "PixtralProcessor":
        pixtral = "transformers.models.pixtral"
        pillow = import_module(f"{pixtral}.image_processing_pil_pixtral")
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, f"{pixtral}.image_processing_pixtral", pillow)
            stock = import_module(f"{pixtral}.processing_pixtral").PixtralProcessor
    else:
        stock = getattr(hf, name)
    video = {"video_processor": "unused"}
    with mock.patch.object(hf.ProcessorMixin, "check_argument_for_proper_class"):
        return stock.from_pretrained(
            folder, backend="pil", **(video if "video_processor" in stock.get_attributes() else {})
        )


def stock_scores(stock):
    def with_pixels(chat):
        return [[IMAGES[p.hash] if isinstance(p, Image) else p for p in turn] for turn in chat]

    pairs = zip(CHATS, ANSWERS, strict=True)
    return [stock.score(with_pixels(chat), text) for chat, row in pairs for text in row]


@pytest.mark.parametrize("name", TRAINED)
def test_a_step_and_then_the_scores_of_stock_transformers(name, world, data, models, tmp_path):
    if name in NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    folder = saved_type(name, models)
    words = "steps=1", "batch_size=3", "optimizer.lr=0.01", "optimizer.warmup=0"
    out = run(world, data, tmp_path, f"model.pretrained={folder}", *words, config="lora")
    stock, adapter = Stock(folder, stock_processor(folder)), weights_of(out)
    before = stock.score([("user", "Hi")], "no")
    for key in (key for key in adapter if ".lora_A." in key):
        layer = stock.model.get_submodule(key.removeprefix("language_model.").split(".lora_")[0])
        layer.weight.data += 32 / 16 * adapter[key.replace("lora_A", "lora_B")] @ adapter[key]
    assert stock.score([("user", "Hi")], "no") != pytest.approx(before, abs=1e-3)

    ours, prompts = mmicl.load(out, precision="fp32"), [*map(prompt_of, CHATS)]
    scores = [score for row in ours.score_prompts(prompts, ANSWERS, IMAGES.get) for score in row]
    assert scores == pytest.approx(stock_scores(stock), abs=1e-3)
    assert ours.backbone.packs == (name not in UNPACKED)
    changed = prompt_of([("user", Image("othertype"), "This?")])
    other = ours.score_prompts([changed], [["fig"]], lambda _: image("other", SIZES["broad"]))
    assert other[0][0] != pytest.approx(scores[-1], abs=2e-3)


def test_the_manual_lists_every_type_that_is_tested(models):
    manual = (ROOT / "docs/chat-models.md").read_text().split("## Model types")[1]
    listed = set(re.findall(r"`([a-z0-9_]+)`", manual.split("\n\n| ")[1]))
    folders = [saved_type(name, models) for name in ("llava", "qwen2", *CHAT_PRESETS)]
    tested = {json.loads((folder / "config.json").read_text())["model_type"] for folder in folders}
    tested |= {name.split()[0] for name in TYPES.keys() - REFUSED}
    assert tested == listed - {"projection"} and len(tested - NEED_TORCHVISION.keys()) >= 25


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_a_type_that_fails_the_probe_is_only_evaluated(name, cause, world, data, models, tmp_path):
    folder = saved_type(name, models)
    with pytest.raises(UserError, match=f"can be evaluated, but not trained: .*{cause}"):
        run(world, data, tmp_path, f"model.pretrained={folder}", config="lora")
    assert isinstance(mmicl.load(folder), StockPredictor)


@pytest.mark.parametrize("name", ["qwen3-vl", "llava-onevision", "smolvlm", "gemma4", "mistral3"])
@pytest.mark.parametrize("family", ["chat", "stock"])
def test_thin_and_tiny_images_are_read(name, family, models):
    model = mmicl.load(saved_type(name, models), family=family)
    shown = [[image(1, size), "?"] for size in ((1050, 5), (3, 700), (1, 1))]
    assert torch.tensor(model.score(shown, [["no"]] * 3)).isfinite().all()


@pytest.mark.parametrize(
    ("name", "max_pixels", "slots"),
    [("mistral3", 32**2, 4), ("glm4v", 2 * 56**2, 4), ("gemma4", 200 * 8**2, 121)],
)
def test_the_pixel_budget_sets_the_slots_of_a_square_image(name, max_pixels, slots, models):
    model = mmicl.load(saved_type(name, models), max_pixels=max_pixels)
    model.measure([A.hash], lambda _: image(1, (400, 400)))
    assert model.backbone.tokens.layouts(Prompt((A,)))[0].slots == slots
