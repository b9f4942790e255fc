"""A model's copies, here on the CPU, answer as one model does."""

from pathlib import Path

import numpy as np
import psutil
import pytest

import mmicl
from helpers import class_folders, image, save_image
from mmicl.episodes.replies import Decoding
from mmicl.io.errors import TrainingError, UserError
from mmicl.io.images.bank import ImageBank
from mmicl.predictors import copies
from mmicl_eval.benchmarks.scoring import read_predictions


def test_two_copies_answer_as_one_and_report_their_failures(trained, tmp_path):
    before = set(psutil.Process().children())
    one, two = mmicl.load(trained), copies.load_copies(str(trained), {"ranks": "2"})
    (worker,) = set(psutil.Process().children()) - before
    bank, files = ImageBank(), [Path(save_image(tmp_path / f"{n}.png", 900 + n)) for n in range(4)]
    prompts = one.interleave([[each, "What is it?"] for each in [*files, image(904)]], bank)
    hashes, candidates = [p.images[0] for p in prompts], [["a0", f"a{n}"] for n in range(1, 6)]
    for ask in (
        lambda model: model.score_prompts(prompts, candidates, bank),
        lambda model: model.image_features(hashes, lambda digest: bank(digest)),
        lambda model: model.represent(prompts, bank).image,
        lambda model: model.score_prompts(prompts[:1], candidates[:1], bank),
    ):
        np.testing.assert_allclose(ask(two), ask(one), atol=1e-4)
    assert two.generate_prompts(prompts, bank, 3) == one.generate_prompts(prompts, bank, 3)
    drawn = [Decoding(3, temperature=1, seed=row) for row in range(len(prompts))]
    assert two.reply(prompts, bank, drawn) == one.reply(prompts, bank, drawn)
    assert (two.fingerprint, two.copies) == (one.fingerprint, 2)

    unseen = bank.add(Path(save_image(tmp_path / "unseen.png", 905)))
    save_image(tmp_path / "unseen.png", 906)
    with pytest.raises(UserError, match="changed while it was in use"):
        two.image_features([hashes[0], unseen], bank)
    worker.kill()
    with pytest.raises(TrainingError, match="A copy of the model ended with status -9"):
        two.image_features(hashes, bank)


def test_there_is_a_copy_for_each_visible_gpu(monkeypatch):
    def gpus(device, ranks=None):
        return [each.get("CUDA_VISIBLE_DEVICES") for each in copies._environments(device, ranks)]

    assert gpus("auto") == [None]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-8f6d,2")
    assert gpus("auto") == gpus("cuda") == ["5", "GPU-8f6d", "2"]
    assert gpus("auto", 2) == ["5", "GPU-8f6d"]
    assert gpus("cuda:1") == gpus("cpu") == [None]
    with pytest.raises(UserError, match="3 are visible"):
        gpus("auto", 4)
    with pytest.raises(UserError, match="is one device"):
        gpus("cuda:1", 2)


def test_an_endpoint_has_no_copies():
    with pytest.raises(UserError, match=r"model\.concurrency"):
        copies.load_copies("http://127.0.0.1:1/v1", {"ranks": 2})


def test_an_evaluation_on_two_ranks_has_the_results_of_one(cli, trained, tmp_path):
    data, scores = class_folders(tmp_path / "in", 10, 3), []
    for ranks in (1, 2):
        words = ["--model", trained, "--data", data, "--out", out := tmp_path / str(ranks)]
        said = cli("eval", "fewshot", *words, "--limit", 7, f"ranks={ranks}").err
        assert ("among 2 copies" in said) == (ranks == 2)
        scores.append([p.scores for p in read_predictions(next(out.glob("predictions/*")))[1]])
    np.testing.assert_allclose(*scores, atol=1e-4)
