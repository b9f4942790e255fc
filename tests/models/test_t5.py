import pytest
import torch
import transformers as hf

from mmicl.models import surgery
from mmicl.models.running import language, t5

SHORT = [[[5]], [[7, 1]], [[9], [4]]]
LONG = [[[5] * 30, [6, 7]], [[7, 1]], [[9], [4, 3, 2]]]


def model_of(kind, **changes):
    sizes = {"vocab_size": 40, "d_model": 24, "d_kv": 16, "d_ff": 32, "num_layers": 2}
    settings = sizes | {"num_heads": 3, "decoder_start_token_id": 0, "dropout_rate": 0.0}
    torch.manual_seed(0)
    return hf.AutoModelForSeq2SeqLM.from_config(hf.AutoConfig.for_model(kind, **settings | changes))


def scores_and_gradients(model, lengths, answers, rows):
    torch.manual_seed(1)
    vectors = [torch.randn(length, 24, requires_grad=True) for length in lengths]
    scores = language.read(model, vectors, answers, packed=bool(rows)).log_probabilities
    return scores, torch.autograd.grad(scores.sum(), [*vectors, *model.parameters()])


@pytest.mark.parametrize("lengths", [(30, 11, 19), (20, 20, 20)])
@pytest.mark.parametrize(("answers", "shortcuts"), [(SHORT, 2), (LONG, 0)])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("t5", {}),
        ("t5", {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
        ("mt5", {}),
    ],
)
def test_the_packed_pass_equals_the_stock_one(
    monkeypatch, kind, changes, answers, shortcuts, lengths
):
    model, calls, shortcut = model_of(kind, **changes), [], t5._attend_in_place
    monkeypatch.setattr(t5, "_attend_in_place", lambda *a: calls.append(1) or shortcut(*a))
    stock = scores_and_gradients(model, lengths, answers, None)
    assert not calls
    packed = scores_and_gradients(model, lengths, answers, [[0, 1, 2]])
    torch.testing.assert_close(packed, stock, rtol=1e-3, atol=2e-4)
    assert len(calls) == shortcuts


def test_the_packed_pass_follows_the_stock_one_in_bf16(monkeypatch):
    model, vectors = model_of("t5"), [torch.randn(length, 24) for length in (30, 11, 19)]
    stock = language.read(model, vectors, LONG, packed=False).log_probabilities
    monkeypatch.setattr(t5, "scaled_dot_product_attention", None)  # It is slow on a CPU.
    narrow = language.read(model.bfloat16(), [v.bfloat16() for v in vectors], LONG, packed=True)
    torch.testing.assert_close(narrow.log_probabilities, stock, rtol=0.02, atol=0.02)


def test_dropout_applies_in_training_alone():
    model = model_of("t5", dropout_rate=0.3)
    stock = scores_and_gradients(model.eval(), (30, 11, 19), SHORT, None)[0]
    for training in (False, True):
        packed = scores_and_gradients(model.train(training), (30, 11, 19), SHORT, [[0, 1, 2]])[0]
        assert torch.allclose(packed, stock, atol=1e-4) != training


@pytest.mark.parametrize("name", ["gelu_new", "gelu_pytorch_tanh"])
def test_the_faster_gelu_equals_the_stock_one(name):
    stock, values = hf.activations.ACT2FN[name], torch.linspace(-60, 60, 4001)
    surgery.fuse_activations(model := torch.nn.Sequential(stock))
    assert model[0] is not stock
    for x in (values, values.clone().requires_grad_()):
        torch.testing.assert_close(model(x), stock(x), atol=1e-6, rtol=1e-6)


def test_gradient_checkpointing_computes_each_layer_again():
    model, calls = model_of("t5").train(), []
    model.encoder.block[0].layer[0].layer_norm.register_forward_hook(lambda *_: calls.append(1))
    plain = scores_and_gradients(model, (30, 11, 19), SHORT, [[0, 1, 2]])
    model.activation_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(scores_and_gradients(model, (30, 11, 19), SHORT, [[0, 1, 2]]), plain)
    assert len(calls) == 1 + 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_new_token_rows_do_not_depend_on_the_type_that_a_model_is_loaded_in(dtype):
    narrow, wide = model_of("t5").to(dtype), model_of("t5").to(dtype).float()
    for model in (narrow, wide):
        surgery.grow_vocabulary(model, 44)
    assert len(wide.shared.weight) == 44
    assert torch.equal(narrow.shared.weight.float(), wide.shared.weight)
