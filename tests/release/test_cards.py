"""A card says what really ran, and only figures of its own weights."""

import json
import shutil

import pytest

import mmicl
from damage import alter
from helpers import image, save_json
from jobs import StopAfter, run
from mmicl.io.images.bank import ImageBank
from mmicl.models.checkpoint import find_checkpoint, read_info, read_training_images
from mmicl.shards.reader import Dataset


def card(source, out, **options):
    mmicl.export(source, out, form="small", **options)
    return (out / "README.md").read_text()


def test_an_unfinished_run_is_exported_only_by_its_checkpoint(world, data, tmp_path):
    with pytest.raises(SystemExit):
        run(world, data, tmp_path / "run", stop=StopAfter(1))
    with pytest.raises(mmicl.UserError, match=r"unfinished.*step-00000001"):
        card(tmp_path / "run", tmp_path / "a")
    text = card(tmp_path / "run/checkpoints/step-00000001", tmp_path / "a")
    assert "after step 1 of 4" in text and "\n## Training\n" in text
    assert "after step 1 of 4" in card(tmp_path / "a", tmp_path / "b")


def test_skipped_updates_are_told_or_refused(trained, tmp_path):
    log = shutil.copytree(trained, tmp_path / "run") / "metrics.jsonl"

    def skip(count):
        log.write_text(
            "".join(json.dumps({"step": n + 1, "skipped": n < count}) + "\n" for n in range(4))
        )

    skip(4)
    with pytest.raises(mmicl.UserError, match="all 4 of its updates were skipped"):
        card(log.parent, tmp_path / "a")
    skip(3)
    assert "3 of its 4 updates were skipped" in card(log.parent, tmp_path / "a")


def test_an_earlier_run_is_known_by_its_weights(world, data, trained, tmp_path):
    first = shutil.copytree(trained, tmp_path / "first")
    second = run(world, data, tmp_path / "second", f"init={first}", "steps=1")
    text = card(second, tmp_path / "a")
    assert text.index("run 1 of 2") < text.index("4 steps of") < text.index("run 2 of 2")
    shutil.rmtree(first)
    run(world, data, first, "steps=2")
    text = card(second, tmp_path / "b")
    assert "2 steps of" not in text and "earlier run's weights" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda results: results.pop("trained_weights"), "which weights"),
        (lambda results: results["trained_weights"].append("other"), "several models"),
        (lambda results: results["trials"][0].update(chosen="…"), "the classifier"),
    ],
)
def test_figures_that_are_not_the_weights_own_are_refused(trained, tmp_path, change, message):
    results = {"format": "mmicl-results", "version": 1, "kind": "evaluation", "benchmark": "table"}
    weights = read_info(find_checkpoint(trained)).fingerprint
    change(results := results | {"trained_weights": [weights], "trials": [{"name": "0-shot"}]})
    save_json(tmp_path / "eval" / "results.json", results)
    with pytest.raises(mmicl.UserError, match=message):
        card(trained, tmp_path / "a", results=tmp_path / "eval")
    assert [path.name for path in tmp_path.iterdir()] == ["eval"]


def test_a_card_gives_the_settings_that_ran_and_the_figure_on_new_images(data, trained, tmp_path):
    asked = {"split": "train", "training_images": "keep", "overrides": ["model.max_tokens=999"]}
    trial = mmicl.evaluate("table", trained, data, tmp_path / "e", **asked).to_dict()["trials"][0]
    text = card(trained, tmp_path / "a", results=tmp_path / "e")
    assert "precision=fp32 model.max_tokens=999." in text
    assert f"without its training images | {trial['without_training_images']['n']} |" in text
    assert trial["without_training_images"]["n"] < trial["n"]


def test_every_form_knows_its_training_images(cli, data, trained, tmp_path):
    card(trained, tmp_path / "small")
    mmicl.export(trained, tmp_path / "full")
    cli("import", tmp_path / "full", "--out", tmp_path / "imported")
    dataset, bank = Dataset(data), ImageBank()
    shown = next(ref.hash for e in dataset.episodes("train") for ref in e.query.images)
    for name in ("small", "full", "imported"):
        images = read_training_images(tmp_path / name)
        assert images.holds(bank, bank.add(dataset.image(shown)))
        assert not images.holds(bank, bank.add(image("unseen")))
    alter(tmp_path / "full" / "model.safetensors")
    assert "altered" in cli("import", tmp_path / "full", "--out", tmp_path / "b", status=2).err
    with pytest.raises(mmicl.UserError, match="altered"):
        mmicl.load(tmp_path / "full")
