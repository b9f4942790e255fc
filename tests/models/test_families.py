"""What every model family must do."""

import json
from dataclasses import replace

import pytest
import torch

from helpers import image
from mmicl.episodes.prompt import Image, Prompt, Proxy
from mmicl.models.features import FeatureStore
from mmicl.models.loading import build_model
from mmicl.predictors.backbone import BackbonePredictor
from mmicl.predictors.stock import StockPredictor
from tiny_models import FAMILIES, family_config

CPU = torch.device("cpu")
PROMPTS = [
    Prompt(("image 0 is ", Proxy(0), Image("a"), ". What is it? Answer:")),
    Prompt(("No image. Answer:",)),
    Prompt((Image("b"), " is a fig. ", Image("a"), " is a yak. ", Image("c"), " is a")),
    Prompt(("Hi",)),
]
CANDIDATES = [["yes", "a goat", "no"], ["x"], ["fig", "yak"], ["a long answer"]]


def pictures(digest):
    return image(digest, (56, 56))


@pytest.fixture(scope="module", params=FAMILIES)
def config(request, models):
    return family_config(request.param, models)


@pytest.fixture(scope="module")
def predictor(config):
    return BackbonePredictor.load(config, None, CPU, torch.float32)


def flat(rows):
    return [value for row in rows for value in row]


def test_batched_scores_equal_single_ones(predictor):
    pairs = zip(PROMPTS, CANDIDATES, strict=True)
    single = [predictor.score_prompts([p], [[c]], pictures)[0][0] for p, row in pairs for c in row]
    batched = predictor.score_prompts(PROMPTS, CANDIDATES, pictures)
    assert flat(batched) == pytest.approx(single, rel=1e-4)


def test_batched_answers_equal_single_ones_when_rows_end_early(predictor, monkeypatch):
    def generated(prompts):
        return [*map(json.loads, predictor.generate_prompts(prompts, pictures, 6))]

    monkeypatch.setattr(predictor.backbone.tokens, "decode", json.dumps)
    whole = generated(PROMPTS)
    monkeypatch.setattr(predictor.backbone.tokens, "stop_ids", {whole[0][0], whole[2][3]})
    single = [generated([prompt])[0] for prompt in PROMPTS]
    assert generated(PROMPTS) == single
    assert single[0] == whole[0][:1]


def test_packed_scores_equal_unpacked_ones(predictor):
    tokens = predictor.backbone.tokens
    inputs = predictor.features.inputs(PROMPTS, tokens, pictures)
    answers = [[tokens.answer_ids(text) for text in row] for row in CANDIDATES]
    packed = predictor.backbone(replace(inputs, rows=[[2, 1], [3, 0]]), answers)
    torch.testing.assert_close(packed, predictor.backbone(inputs, answers), rtol=1e-4, atol=1e-4)


def test_a_demonstrations_image_reaches_the_model(predictor):
    changed = Prompt((Image("z"), *PROMPTS[2].segments[1:]))
    before, after = flat(predictor.score_prompts([PROMPTS[2], changed], [["fig"]] * 2, pictures))
    assert abs(before - after) > 1e-5


def test_the_supervised_tokens_spell_the_target(predictor):
    tokens = predictor.backbone.tokens
    ids = tokens.answer_ids("a red fox")
    assert (tokens.decode(ids), ids[-1]) == ("a red fox", tokens.eos_id)


def test_users_text_cannot_forge_a_slot_or_end_a_turn(predictor):
    tokens = predictor.backbone.tokens
    text = "图 <image> <image3> <|image_pad|> </s> <|end|>"
    ids, plain = (tokens.prompt_ids(Prompt((Image("a"), words))) for words in (text, "x"))
    assert ids.count(tokens.slot_id) == tokens.slots
    assert ids.count(tokens.eos_id) == plain.count(tokens.eos_id)
    assert tokens.slot_id not in tokens.answer_ids(text)


def test_slots_without_their_images_are_an_error(predictor):
    inputs = predictor.features.inputs(PROMPTS, predictor.backbone.tokens, pictures)
    with pytest.raises(ValueError, match="do not match"):
        predictor.backbone.embed(replace(inputs, order=inputs.order[1:]))


def test_many_images_fit_though_proxies_are_few(predictor):
    many = Prompt(tuple(s for n in range(25) for s in (Proxy(n), Image(str(n % 3)))))
    assert predictor.score_prompts([many], [["x"]], pictures)[0][0] < 0


def test_representations_tell_text_from_image(predictor):
    prompts = [Prompt((Image(h), text * 3), "x") for h, text in ("aq", "bq", "ar")]
    text, picture, output = predictor.represent(prompts, pictures)
    assert text.shape == picture.shape == (3, 3, 32) and output.shape == (3, 32)
    assert text[0, 0] == pytest.approx(text[1, 0]) and text[0, 0] != pytest.approx(text[2, 0])
    assert picture[0, 0] != pytest.approx(picture[1, 0])


def test_a_training_projection_gives_the_same_scores(config, predictor):
    backbone = build_model(config, torch.float32).backbone.eval()
    store = FeatureStore(backbone.freeze(["projection"], CPU, torch.float32))
    inputs = store.inputs(PROMPTS[:3], backbone.tokens, pictures)
    scores = backbone(inputs, [[backbone.tokens.answer_ids("x")]] * 3).flatten().tolist()
    expected = flat(predictor.score_prompts(PROMPTS[:3], [["x"]] * 3, pictures))
    assert scores == pytest.approx(expected, rel=1e-4)
    assert store.encoded == 3


@pytest.mark.parametrize("family", ["llava", "qwen2"])
def test_chat_models_equal_their_own_processor_and_forward(family, models):
    config = family_config(family, models)
    ours = BackbonePredictor.load(config, None, CPU, torch.float32)
    stock = StockPredictor(config, CPU, torch.float32)
    expected = flat(stock.score_prompts(PROMPTS, CANDIDATES, pictures))
    assert flat(ours.score_prompts(PROMPTS, CANDIDATES, pictures)) == pytest.approx(expected, 1e-4)
    assert ours.generate_prompts(PROMPTS, pictures, 5) == stock.generate_prompts(
        PROMPTS, pictures, 5
    )
