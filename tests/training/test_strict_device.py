"""Every family on a pretended GPU: no tensor strays, and the host seldom waits."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from helpers import image
from jobs import model_words, settings
from mmicl.models.config import ModelConfig
from mmicl.models.features import FeatureStore
from mmicl.models.loading import build_model
from mmicl.predictors.backbone import BackbonePredictor
from mmicl.training.job import prepare_job
from mmicl.training.loop import Trainer
from strict_device import CUDA, strict_cuda
from tiny_models import CHAT_PRESETS, FAMILIES, saved_model

LORA = ["model.lora.rank=2", "trainable=lora,projection", "precision=bf16", "batch_size=4"]
STOCK_WAITS = {
    "get_placeholder_mask": 1,
    "torch_compilable_check": 1,
    "_ignore_bidirectional_mask_sdpa": 1,
    "_ignore_causal_mask_sdpa": 2,  # The second only for a padded prompt.
    "create_recurrent_attention_mask": 1,
    "lazy_initialization": 1,  # Of a recurrent layer's cache.
    "pack_image_features": 3,  # One for each image.
    "_deepstack_process": 4,  # Two for each of the tiny Qwen3-VL's two levels,
    "backward": 6,  # and three for their gradients.
}
"""The most in one pass, by function."""


def words_for(family, models):
    if family in FAMILIES:
        return model_words(family, models)
    return [
        "model.assemble=null",
        f"model.pretrained={saved_model(family, models)}",
        "model.image_size=null",
    ]


def own_waits(waits, passes):
    """Those of ours and of DeepSpeed. A stock model may wait only at the places that are named."""
    own = Counter()
    for (cause, place), count in waits.items():
        function = place.partition(":")[2]
        if place.startswith("transformers.") or (cause, function) == ("boolean index", "backward"):
            assert count <= STOCK_WAITS[function] * passes, (place, count)
        else:
            own[cause, place] = count
    return own


def test_the_device_catches_strays_and_counts_waits():
    with strict_cuda() as waits:
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        for fault in (lambda: there + here, lambda: torch.nn.Linear(3, 3)(there), there.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                fault()
        there.sum().item(), there.tolist(), there[there > 0], here.cuda()
        here.to("cuda", non_blocking=True)
        assert waits.total() == 4


@pytest.mark.parametrize("family", [*FAMILIES, *CHAT_PRESETS])
def test_a_warm_step_waits_once(world, data, models, tmp_path, family):
    words = [*words_for(family, models), *LORA, "micro_batch_size=2"]
    job = prepare_job("tiny-stage2", settings(data, tmp_path, *words))
    with ExitStack() as stack:
        trainer = Trainer(job, world, stack)
        expected = trainer.step(0, trainer.stream(0, 1), 0.0)
    with strict_cuda() as waits, ExitStack() as stack:
        trainer = Trainer(job, replace(world, device=CUDA), stack)
        assert next(trainer.engine.backbone.parameters()).is_cuda
        trainer.step(0, trainer.stream(0, 1), 0.0)
        waits.clear()
        warm = trainer.step(0, trainer.stream(0, 1), 0.0)
    own = own_waits(waits, passes=2)
    assert own.total() == 1, own
    assert warm["loss"] == pytest.approx(expected["loss"], rel=0.02)
    assert warm["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.1)


@pytest.mark.parametrize("family", [*FAMILIES, *CHAT_PRESETS])
def test_scoring_waits_once_and_generating_once_in_eight_tokens(data, models, tmp_path, family):
    config = prepare_job("tiny-stage2", settings(data, tmp_path, *words_for(family, models))).config
    prompts = [[image(1), "What is it?"], ["And", image(2), "this one here?"], ["No image."]]
    candidates = [["a", "b c"]] * 3

    def predictor(device):
        return BackbonePredictor.load(config.model, None, torch.device(device), torch.float32)

    plain = predictor("cpu")
    expected = plain.score(prompts, candidates), plain.generate(prompts, max_new_tokens=16)
    with strict_cuda() as waits:
        model = predictor("cuda")
        model.score(prompts, candidates)
        waits.clear()
        scores = model.score(prompts, candidates)
        scoring = own_waits(waits, passes=1)
        waits.clear()
        replies = model.generate(prompts, max_new_tokens=16)
        generating = own_waits(waits, passes=16)
    assert scoring.total() == 1 and generating.total() <= 2, (scoring, generating)
    torch.testing.assert_close(scores, expected[0], atol=1e-3, rtol=0)
    assert replies == expected[1]


def test_images_of_one_shape_are_encoded_together_as_they_are_alone(models, tmp_path):
    config = ModelConfig(pretrained=str(saved_model("qwen3-vl", models)))
    images = {f"i{n}": image(n).resize((96, 64) if n % 2 else (64, 96)) for n in range(6)}

    def encode(device):
        encoder = build_model(config, torch.float32).backbone.freeze([], device, torch.float32)
        (stage,), batches = encoder.stages, []
        counted = replace(stage, run=lambda some: batches.append(len(some)) or stage.run(some))
        store = FeatureStore(replace(encoder, stages=[counted]), tmp_path / device.type)
        return store.get(list(images), images.__getitem__), batches

    alone, _ = encode(torch.device("cpu"))
    with strict_cuda():
        together, batches = encode(CUDA)
    assert batches == [3, 3] and len(list(tmp_path.glob("cuda/**/*.safetensors"))) == 6
    torch.testing.assert_close(together, alone)
