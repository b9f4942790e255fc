import psutil
import torch
import transformers as hf

from mmicl.models.config import ModelConfig
from mmicl.models.emulation import fast_products
from mmicl.models.loading import build_model
from tiny_models import T5, blip


def test_weights_for_zero_3_stay_in_their_files_until_they_are_partitioned(tmp_path):
    blip(hf.InstructBlipForConditionalGeneration, T5)(tmp_path)
    backbone = build_model(ModelConfig(pretrained=str(tmp_path)), None).backbone
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if str(tmp_path) in m.path]
    spans = [range(*(int(end, 16) for end in m.addr.split("-"))) for m in maps]
    assert all(any(p.data_ptr() in span for span in spans) for p in backbone.parameters())


def test_emulated_bf16_gives_torchs_own_results_and_gradients(monkeypatch):
    monkeypatch.setattr("mmicl.models.emulation.has_native_bf16", lambda _: False)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, dtype=torch.bfloat16)
    tokens = torch.randn(9, 2, 32, dtype=torch.bfloat16, requires_grad=True)

    def compute():
        output = layer(tokens)
        return output, *torch.autograd.grad(output[..., 0].sum(), tokens)

    expected = compute()
    with fast_products(tokens.device, torch.bfloat16):
        torch.testing.assert_close(compute(), expected, atol=0.05, rtol=0)
