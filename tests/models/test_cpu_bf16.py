"""The faster paths of a CPU with bf16 give what the stock ones give."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import mmicl
from helpers import image
from mmicl.episodes.prompt import Prompt, Role
from mmicl.models.chat import cpu_vision
from mmicl.models.hardware import has_native_bf16
from mmicl.models.running import cpu_attention
from mmicl.models.running.cpu_linear import PackedLinear
from tiny_models import CHAT_PRESETS, saved_model

needs_bf16 = pytest.mark.skipif(not has_native_bf16(torch.device("cpu")), reason="no bf16")


def error(values, expected):
    return float((values.float() - expected).detach().norm() / expected.detach().norm())


@pytest.fixture
def causal_calls(monkeypatch, tmp_path):
    """For each use of attention by products, whether it was causal."""
    calls, attend = [], cpu_attention.attend

    def counted(*given, causal):
        calls.append(causal)
        return attend(*given, causal=causal)

    monkeypatch.setenv("MMICL_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(cpu_attention, "attend", counted)
    return calls


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1, 7, 16, 41])
def test_attention_by_products_has_the_values_and_gradients_of_sdpa(tokens, causal, monkeypatch):
    monkeypatch.setattr(cpu_attention, "ROWS", 16)
    monkeypatch.setattr(cpu_attention, "STEP", 4)
    torch.manual_seed(0)
    parts = [torch.randn(2, heads, tokens, 24, requires_grad=True) for heads in (6, 2, 2)]
    expected = scaled_dot_product_attention(*parts, scale=0.3, is_causal=causal, enable_gqa=True)
    read, weights = cpu_attention.attend(*parts, 0.3, causal=causal), torch.randn_like(expected)
    assert error(read, expected) < 0.01
    gradients = (
        torch.cat(torch.autograd.grad(each, parts, weights), 1) for each in (read, expected)
    )
    assert error(*gradients) < 0.02


def test_no_scores_are_kept_for_the_gradient():
    kept = []
    parts = torch.randn(3, 1, 2, 512, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        cpu_attention.attend(*parts, None, causal=True)
    assert 0 < sum(kept) < 2 * parts.numel()


@pytest.mark.parametrize("case", ["masked", "causal"])
def test_other_attention_is_left_to_sdpa(case):
    torch.manual_seed(0)
    module, (query, key, value) = nn.Module(), torch.randn(3, 1, 4, 9, 8)
    module.is_causal = case == "causal"
    mask = torch.ones(1, 1, 9, 9).tril().bool() if case == "masked" else None
    expected = scaled_dot_product_attention(query, key, value, is_causal=True)
    read, _ = cpu_vision._attention(module, query, key, value, mask)
    assert error(read, expected.transpose(1, 2)) < 1e-5


@pytest.mark.bf16
@needs_bf16
@pytest.mark.parametrize("name", ["llava", *CHAT_PRESETS])
def test_features_in_bf16_are_close_to_those_in_fp32(name, models, causal_calls):
    def features(precision):
        store = mmicl.load(saved_model(name, models), precision=precision).features
        return store.get(["fig"], lambda digest: image(digest, (84, 56)))[0]

    expected = features("fp32")
    assert not causal_calls
    assert error(features("bf16"), expected) < 0.02
    assert set(causal_calls) == {False}


@pytest.mark.bf16
@needs_bf16
def test_packed_prompts_score_in_bf16_as_in_fp32(models, causal_calls):
    prompts = [Prompt((Role("user"), f"{word} is it? " * 30)) for word in ("What", "Who")]
    expected, scores = (
        torch.tensor(model.score_prompts(prompts, [["a goat", "no"]] * 2, image))
        for model in (
            mmicl.load(saved_model("llava", models), precision=p) for p in ("fp32", "bf16")
        )
    )
    assert error(scores, expected) < 0.01
    assert set(causal_calls) == {True}


@pytest.mark.bf16
@needs_bf16
@pytest.mark.parametrize("name", ["llava", *CHAT_PRESETS])
def test_a_decoder_is_packed_in_bf16_and_scores_as_in_fp32(name, models, causal_calls):
    prompts, scores, packed = [Prompt((Role("user"), "What is it?"))], {}, {}
    for precision in ("fp32", "bf16"):
        model = mmicl.load(saved_model(name, models), precision=precision)
        layers = model.backbone.language_model.modules()
        packed[precision] = any(isinstance(layer, PackedLinear) for layer in layers)
        scores[precision] = torch.tensor(model.score_prompts(prompts, [["a goat", "no"]], image))
    assert packed == {"fp32": False, "bf16": True}
    assert error(scores["bf16"], scores["fp32"]) < 0.01


@pytest.mark.bf16
@needs_bf16
@torch.no_grad()
def test_a_packed_layer_takes_in_only_a_tanh_gelu():
    torch.manual_seed(0)
    inputs = torch.randn(2, 7, 32) * 3
    for activation, fused in ((cpu_vision.TanhGelu(), True), (nn.SiLU(), False)):
        mlp = nn.Sequential()
        mlp.fc1, mlp.activation_fn, mlp.fc2 = nn.Linear(32, 48), activation, nn.Linear(48, 32)
        expected = mlp(inputs)
        cpu_vision._pack_layers(mlp.bfloat16())
        assert error(mlp(inputs.bfloat16()), expected) < 0.02
        assert mlp.fc1.then_gelu == fused
