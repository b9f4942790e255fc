import json
import math

import pytest
import torch
import transformers as hf

from helpers import image, save_json
from mmicl.episodes.prompt import Image, Prompt, Proxy
from mmicl.io.config import validate
from mmicl.io.errors import UserError
from mmicl.models.blip.assemble import vision_from_dinov2
from mmicl.models.config import ModelConfig
from mmicl.models.features import FeatureStore
from mmicl.models.loading import build_model
from tiny_models import family_config, saved_model

CPU = torch.device("cpu")
PROMPT = Prompt(("a ", Proxy(0), Image("a"), " b ", Proxy(1), Image("b"), " c"))


def frozen(config, root=None, trainable=()):
    backbone = build_model(config, torch.float32).backbone.eval()
    return backbone, FeatureStore(backbone.freeze(trainable, CPU, torch.float32), root)


@pytest.mark.parametrize(
    ("family", "changes", "qformer_ids"),
    [
        ("t5", {}, []),
        ("t5", {"qformer_text": "empty"}, [101, 102]),
        ("llama", {}, []),
        ("instruction", {}, hf.ByT5Tokenizer().encode(PROMPT.words)),
        ("blip2", {}, None),
    ],
)
@torch.no_grad()
def test_our_logits_equal_the_stock_models(models, family, changes, qformer_ids):
    config = family_config(family, models, **changes)
    backbone, store = frozen(config)
    stock, tokens = build_model(config, torch.float32).backbone.stock_model(), backbone.tokens
    ids = torch.tensor([tokens.prompt_ids(PROMPT)])
    given = {"pixel_values": torch.stack([backbone.preprocess(image(h)) for h in "ab"])}
    if qformer_ids is not None:
        given["qformer_input_ids"] = torch.tensor([qformer_ids] * 2, dtype=torch.long)
    inputs, vocabulary = store.inputs([PROMPT], tokens, image), list(range(259))
    if stock.config.use_decoder_only_language_model:
        theirs = stock(input_ids=ids, **given).logits[0, -1]
    else:
        theirs = stock(input_ids=ids, decoder_input_ids=ids[:, :1] * 0, **given).logits[0, -1]
    ours = backbone(inputs, [[[token] for token in vocabulary]])[0]
    torch.testing.assert_close(ours, theirs.log_softmax(-1)[vocabulary], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_dinov2_computes_the_same_inside_the_stock_vision_model(tmp_path):
    torch.manual_seed(0)
    settings = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    dino = hf.Dinov2Model(hf.Dinov2Config(**settings, image_size=70)).eval()
    for weight in dino.parameters():
        weight.add_(torch.randn_like(weight) * 0.1)
    dino.save_pretrained(tmp_path)
    pixels = torch.randn(2, 3, 42, 42)
    ours = vision_from_dinov2(tmp_path, 42).eval()(pixels)[0]
    torch.testing.assert_close(ours, dino(pixels)[0], atol=1e-4, rtol=1e-4)


def test_small_pins_its_ids_and_keeps_flan_t5s_own_head():
    backbone = build_model(validate(ModelConfig, "small"), torch.float32).backbone
    ids = backbone.tokens.prompt_ids(Prompt(("图 <extra_id_0> </s> is", Proxy(3), Image("a"))))
    assert ids[-4:] == [32104, 32100, 32100, 1] and max(ids[:-4]) < 32000 and 1 not in ids[:-4]
    language = backbone.language_model
    assert language.shared.weight.shape[0] == 32128
    assert not torch.equal(language.lm_head.weight, language.shared.weight)


def test_a_slot_id_among_the_words_is_refused(models):
    with pytest.raises(UserError, match="collides"):
        frozen(family_config("t5", models, slot_id=100))


def test_cached_features_equal_fresh_ones_and_serve_the_next_stage(models, tmp_path):
    config = family_config("t5", models)
    frozen(config, tmp_path, ["qformer"])[1].get(["a", "b"], image)
    second = frozen(config, tmp_path)[1]
    fresh = frozen(config)[1].get(["b", "a"], image)
    torch.testing.assert_close(second.get(["b", "a"], image), fresh, atol=0, rtol=0)
    assert second.encoded == 0


@pytest.mark.parametrize(
    "change", [{"image_mean": [0, 0, 0]}, {"qformer_text": "empty"}, {"assemble": {"seed": 1}}]
)
def test_a_cache_of_other_weights_or_preprocessing_is_not_used(models, tmp_path, change):
    stale = frozen(family_config("t5", models), tmp_path)[1].get(["a"], image)[0]
    other = family_config("t5", models, **change)
    features = frozen(other, tmp_path)[1].get(["a"], image)[0]
    assert torch.equal(features, frozen(other)[1].get(["a"], image)[0])
    assert not torch.equal(features, stale)


def test_a_damaged_cache_entry_is_computed_again(models, tmp_path):
    store = frozen(family_config("t5", models), tmp_path)[1]
    expected = store.get(["a"], image)[0]
    for path in tmp_path.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-8])
    assert torch.equal(store.get(["a"], image)[0], expected)


VICUNA = {"model_type": "llama", "vocab_size": 32001, "tie_word_embeddings": False}
FLAN = {"model_type": "t5", "vocab_size": 32128, "num_layers": 24, "d_kv": 64}
FLAN |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
XL = FLAN | {"d_model": 2048, "d_ff": 5120, "num_heads": 32}
XXL = FLAN | {"d_model": 4096, "d_ff": 10240, "num_heads": 64}
V13 = VICUNA | {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40}


@pytest.mark.parametrize(
    ("preset", "model", "text", "billions", "query_and_value"),
    [
        ("xl-stage2", "instructblip-xl", XL, 4.02, 72 * 2 * 2048**2),
        ("xxl-stage2", "instructblip-xxl", XXL, 12.31, 72 * 2 * 4096**2),
        ("vicuna-7b-stage2", "instructblip-vicuna-7b", VICUNA, 7.91, 32 * 2 * 4096**2),
        ("vicuna-13b-stage2", "instructblip-vicuna-13b", V13, 14.19, 40 * 2 * 5120**2),
        ("xl-stage2", "blip2-xl", XL, 3.94, 72 * 2 * 2048**2),
        ("xxl-stage2", "blip2-xxl", XXL, 12.23, 72 * 2 * 4096**2),
    ],
)
def test_published_sizes_in_a_dry_run(
    cli, tmp_path, preset, model, text, billions, query_and_value
):
    kind = "blip-2" if model.startswith("blip2") else "instructblip"
    heads = {"num_attention_heads": 40} if text is V13 else {}
    save_json(tmp_path / "config.json", {"model_type": kind, "text_config": text | heads})
    hf.ByT5Tokenizer(extra_ids=0).save_pretrained(tmp_path)
    words = ["train", "--dry-run", "--json", "--config", preset, "--ranks", 8, "steps=7"]
    words += ["--gpu-gb", 80]
    words += [f"model={model}", f"model.pretrained={tmp_path}"]
    report = json.loads(cli(*words).out)
    trained = report["trainable"]
    assert trained["attention_query"] + trained["attention_value"] == query_and_value
    assert report["parameters"] / 1e9 == pytest.approx(billions, abs=0.01)
    assert report["steps"] == 7 and report["problem"] is None
    assert report["accumulation"] == math.ceil(18 / (report["micro_batch_tokens"] // 1152))
    sharded = json.loads(cli(*words, "deepspeed=zero3").out)["memory_gb"]
    assert sharded["weights"] == pytest.approx(report["memory_gb"]["weights"] / 8, abs=0.01)


def test_a_base_that_lacks_a_weight_is_refused(models, tmp_path):
    stock = hf.AutoModelForImageTextToText.from_pretrained(saved_model("blip2", models))
    del stock.language_projection.bias
    stock.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"lacks 1 weights, such as language_projection\.bias"):
        build_model(ModelConfig(pretrained=str(tmp_path)), torch.float32)


@pytest.mark.parametrize("offset", [0, 5])
@torch.no_grad()
def test_a_fresh_qformer_is_centred_only_on_images_that_are_alike(models, offset):
    backbone = frozen(family_config("t5", models), trainable=["qformer"])[0]
    torch.manual_seed(0)
    features = torch.randn(32, 1, 32).expand(-1, 17, -1) + offset * torch.randn(32)

    def likeness():
        outputs = backbone.query(backbone.qformer, backbone.query_tokens, features, [])[:, 0]
        return float(torch.cosine_similarity(outputs[1:], outputs[:-1]).mean())

    before = likeness()
    backbone.start_from(lambda: features)
    assert likeness() < 0.3 < 0.9 < before if offset else likeness() == before
