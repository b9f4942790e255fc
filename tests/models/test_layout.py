"""Tiles follow an image's shape, and a training fixes one layout that other engines can follow."""

import pytest

import mmicl
from helpers import built, image, save_image, save_table
from jobs import StopAfter, run
from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.errors import UserError
from mmicl.models.chat.layout import fitted_layout
from mmicl.models.checkpoint import find_checkpoint, read_info
from mmicl.models.config import ModelConfig
from mmicl.release.export import export
from stock_loop import Stock, processor_of
from tiny_models import saved_model

PHOTO, RECEIPT, PAGE, LINE = (300, 200), (450, 1024), (724, 1024), (400, 20)
TILE, SLOTS = 32, 4
WHOLE = {"smolvlm": {"do_image_splitting": False}, "internvl": {"crop_to_patches": False}}
CUT_IN_TWO = {"do_image_splitting": True, "size": {"longest_edge": 2 * TILE}}
CUT_IN_THREE = {
    "smolvlm": {"do_image_splitting": True, "size": {"longest_edge": 3 * TILE}},
    "internvl": {"crop_to_patches": True, "max_patches": 3},
    "gemma3": {"do_pan_and_scan": True, "pan_and_scan_max_num_crops": 3},
}


def score(predictor, size, before="See "):
    prompt = Prompt((Role("user"), before, Image(f"{size[0]}x{size[1]}"), "What is it?"))
    return predictor.score_prompts([prompt], [["a fig"]], lambda _: image(1, size))[0][0]


def stock_score(stock, size, before="See "):
    expected = stock.score([("user", before, image(1, size), "What is it?")], "a fig")
    return pytest.approx(expected, abs=1e-4)


def tiles(predictor, size):
    tokens, name = predictor.backbone.tokens, f"{size[0]}x{size[1]}"
    tokens.measure([name], lambda _: image(1, size))
    return tokens.layouts(Prompt((Role("user"), Image(name))))[0].slots // SLOTS


@pytest.mark.parametrize("name", CUT_IN_THREE)
def test_by_default_only_a_long_image_is_cut_into_tiles(name, models):
    folder = saved_model(name, models)
    predictor = mmicl.load(folder, precision="fp32")
    assert score(predictor, PHOTO) == stock_score(Stock(folder, **WHOLE.get(name, {})), PHOTO)
    assert score(predictor, RECEIPT) == stock_score(Stock(folder, **CUT_IN_THREE[name]), RECEIPT)
    assert tiles(predictor, LINE) == 5
    assert [tiles(predictor, s) for s in [(64, 160), (900, 1200), (1920, 1080)]] == [1, 1, 1]


def test_the_budget_limits_the_tiles_and_the_cache_keeps_layouts_apart(models):
    folder = saved_model("smolvlm", models)
    whole = mmicl.load(folder, precision="fp32", tiling=False)
    squashed = [score(whole, size) for size in (PHOTO, LINE)]
    shaped = mmicl.load(folder, precision="fp32")
    assert score(shaped, PHOTO) == squashed[0]
    assert shaped.features.encoded == 0
    assert score(shaped, LINE) != squashed[1]
    limited = mmicl.load(folder, precision="fp32", max_pixels=(2 * TILE) ** 2)
    assert score(limited, LINE) == stock_score(Stock(folder, **CUT_IN_TWO), LINE)
    assert tiles(mmicl.load(folder, max_pixels=TILE**2), LINE) == 1


def test_an_export_that_names_no_tiling_keeps_one_tile(models, tmp_path):
    export(ModelConfig(pretrained=str(saved_model("smolvlm", models))), tmp_path / "export")
    assert tiles(mmicl.load(tmp_path / "export"), RECEIPT) == 1


def test_auto_is_refused_where_another_setting_decides(models):
    with pytest.raises(UserError, match=r"no effect beside model\.image_size"):
        mmicl.load(saved_model("smolvlm", models), tiling="auto", image_size=32)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([PHOTO] * 20 + [RECEIPT], (False, None, True)),
        ([PHOTO] * 3 + [RECEIPT], ("auto", None, True)),
        ([PHOTO, RECEIPT, PAGE, LINE], (True, (3 * TILE) ** 2, None)),
        ([LINE], (True, (4 * TILE) ** 2, None)),
    ],
)
def test_a_training_chooses_by_its_images(sizes, expected, models):
    config = fitted_layout(ModelConfig(pretrained=str(saved_model("smolvlm", models))), sizes)
    assert (config.tiling, config.max_pixels, config.blank_line) == expected


@pytest.mark.parametrize(("name", "given"), [("qwen3-vl", {}), ("smolvlm", {"format": "mic"})])
def test_a_training_leaves_other_models_alone(name, given, models):
    config = ModelConfig(pretrained=str(saved_model(name, models)), **given)
    assert fitted_layout(config, [RECEIPT]) == config


def test_the_blank_line_is_in_the_saved_template_once(models, tmp_path):
    folder = saved_model("smolvlm", models)
    predictor = mmicl.load(folder, precision="fp32", tiling=False, blank_line=True)
    plain = Stock(folder, **WHOLE["smolvlm"])
    assert score(predictor, PHOTO) == stock_score(plain, PHOTO, before="See\n\n")
    plain.model.save_pretrained(tmp_path)
    predictor.backbone.save_processor(tmp_path)
    saved = Stock(None, processor_of(tmp_path, folder), plain.model)
    assert score(predictor, PHOTO) == stock_score(saved, PHOTO)
    again = mmicl.load(tmp_path, precision="fp32", blank_line=True)
    assert score(again, PHOTO) == stock_score(saved, PHOTO)


def test_a_run_stores_its_layout_and_resumes_with_it(world, models, tmp_path):
    rows = [{"image": f"{n}.png", "question": "Total?", "answer": str(n)} for n in range(6)]
    for row in rows:
        save_image(tmp_path / row["image"], size=(80, 800))
    data, out = tmp_path / "data", tmp_path / "run"
    built(save_table(tmp_path / "rows.csv", rows), data)
    words = f"model.pretrained={saved_model('smolvlm', models)}", "steps=2", "batch_size=2"
    with pytest.raises(SystemExit):
        run(world, data, out, *words, config="lora", stop=StopAfter(1))
    run(world, data, out, *words, config="lora")
    stored = read_info(find_checkpoint(out)).model
    assert (stored.tiling, stored.max_pixels) == (True, (4 * TILE) ** 2)
    assert tiles(mmicl.load(out), PHOTO) == 13
