"""A vision encoder that is rearranged for a CPU gives the features of the stock one."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import mmicl
from helpers import image
from mmicl.models.chat import cpu_vision
from mmicl.models.hardware import has_native_bf16
from tiny_models import CHAT_PRESETS, saved_model

needs_bf16 = pytest.mark.skipif(not has_native_bf16(torch.device("cpu")), reason="no bf16")


def error(values, expected):
    return float((values.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("most_scores", [1, 700, 1 << 20])
def test_attention_by_products_is_sdpa_in_blocks_of_any_size(most_scores, monkeypatch):
    monkeypatch.setattr(cpu_vision, "MOST_SCORES", most_scores)
    torch.manual_seed(0)
    parts = torch.randn(3, 2, 25, 4, 24).transpose(2, 3)
    expected = scaled_dot_product_attention(*parts, scale=0.3).transpose(1, 2)
    assert error(cpu_vision.attend(*parts, 0.3), expected) < 0.01


@pytest.mark.parametrize("case", ["masked", "causal", "shared heads"])
def test_other_attention_is_left_to_sdpa(case):
    torch.manual_seed(0)
    module, (query, key, value) = nn.Module(), torch.randn(3, 1, 4, 9, 8)
    module.is_causal = case == "causal"
    mask = torch.ones(1, 1, 9, 9).tril().bool() if case == "masked" else None
    if case == "shared heads":
        key, value, module.num_key_value_groups = key[:, :2], value[:, :2], 2
    expected = scaled_dot_product_attention(
        query, key, value, mask, is_causal=module.is_causal, enable_gqa=True
    )
    read, _ = cpu_vision._attention(module, query, key, value, mask)
    assert error(read, expected.transpose(1, 2)) < 1e-5


@needs_bf16
@pytest.mark.parametrize("name", ["llava", *CHAT_PRESETS])
def test_features_in_bf16_are_close_to_those_in_fp32(name, models, monkeypatch, tmp_path):
    monkeypatch.setenv("MMICL_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    calls, attend = [], cpu_vision.attend
    monkeypatch.setattr(cpu_vision, "attend", lambda *given: calls.append(1) or attend(*given))

    def features(precision):
        store = mmicl.load(saved_model(name, models), precision=precision).features
        return store.get(["fig"], lambda digest: image(digest, (84, 56)))[0]

    expected = features("fp32")
    assert not calls
    assert error(features("bf16"), expected) < 0.02
    assert calls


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
