"""Nothing that is tested on is trained on, and a checkpoint knows what was."""

import hashlib
import json
import random
import shutil
from itertools import combinations
from pathlib import Path

import pytest
import yaml
from PIL import Image

from damage import alter, remove
from helpers import built, class_folders, image, question_rows, save_image, save_table, save_text
from jobs import run
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import pixel_hash
from mmicl.io.images.sets import ImageSet
from mmicl.models import checkpoint
from mmicl.shards.reader import Dataset
from mmicl.shards.streaming import open_dataset
from mmicl_data.exports.data import export_data
from mmicl_data.exports.mic import export_mic

STORED = Path(__file__).parents[1] / "stored"
SAVINGS = [("png", {}), ("png", {"compress_level": 0}), ("bmp", {}), ("webp", {"lossless": True})]


def save_copy(path, seed, rng):
    """The pixels of `seed`, in one of several kinds of file. Returns its name."""
    suffix, options = rng.choice(SAVINGS)
    path.parent.mkdir(parents=True, exist_ok=True)
    image(seed, (8, 8)).save(path.with_suffix(f".{suffix}"), **options)
    return path.with_suffix(f".{suffix}").name


def pixels(dataset, *samples):
    return {dataset.image(ref.hash).tobytes() for sample in samples for ref in sample.images}


def random_sources(root, rng):
    """Two tables and class folders, whose rows draw their images and groups from one stock."""
    sources = {"classes": {"path": "classes", "ways": 2}}
    for number, seed in enumerate(rng.sample(range(150), 32)):
        save_copy(root / "classes" / f"kind_{number % 4}" / str(number), seed, rng)
    for name in ("a", "b"):
        rows = [
            {
                "image_0": save_copy(root / name / f"{n}-0", rng.randrange(150), rng),
                "image_1": save_copy(root / name / f"{n}-1", rng.randrange(150), rng)
                if rng.random() < 0.2
                else "",
                "question": f"Q{n}?",
                "answer": f"a{n % 3}",
                "group": rng.choice(["", f"g{rng.randrange(30)}"]),
                "split": rng.choice(["train"] * 6 + ["validation", "test"]),
            }
            for n in range(40)
        ]
        sources[name] = {"path": str(save_table(root / name / "t.csv", rows)), "shots": [0, 2]}
    return sources


@pytest.mark.parametrize("seed", range(8))
def test_no_built_split_shares_pixels_or_groups_with_another(tmp_path, seed):
    rng = random.Random(seed)
    config = {
        "sources": random_sources(tmp_path, rng),
        "selection": rng.choice(["random", "balanced"]),
    }
    config["holdout"] = {"test": rng.choice([0, 0.2]), "validation": rng.choice([0, 0.1])}
    dataset = built(save_text(tmp_path / "mix.yaml", yaml.dump(config)), tmp_path / "out")
    held = {}
    for split in ("train", "validation", "test"):
        samples = []
        for episode in dataset.episodes(split):
            assert not pixels(dataset, episode.query) & pixels(dataset, *episode.demonstrations)
            samples += [episode.query, *(episode.demonstrations if split == "train" else ())]
        held[split] = pixels(dataset, *samples) | {s.group for s in samples if s.group}
    assert dataset.manifest.dropped
    assert not any(one & other for one, other in combinations(held.values(), 2))


def split_table(folder, splits, pictures=None):
    rows = question_rows(len(splits), pictures)
    return save_table(
        folder / "t.csv", [r | {"split": s} for r, s in zip(rows, splits, strict=True)]
    )


def ids(dataset, split):
    return sorted(episode.query.id for episode in dataset.episodes(split))


def test_the_test_split_stays_whole_and_the_dropped_rows_say_why(tmp_path):
    table = split_table(tmp_path, ["train"] * 3 + ["test"] * 3, pictures=4)
    dataset = built(table, tmp_path / "out", "shots=0")
    assert (ids(dataset, "train"), ids(dataset, "test")) == (["r2"], ["r3", "r4", "r5"])
    first = json.loads((tmp_path / "out" / "dropped.jsonl").read_text().splitlines()[0])
    assert first["reason"] == "it shares an image with t.csv, row 6, a test row"


def test_a_source_that_would_leak_whole_is_refused_with_advice_that_works(tmp_path):
    table = split_table(tmp_path, ["train", "train", "test", "test"], pictures=2)
    with pytest.raises(UserError, match=r"would leak.*as_split=train"):
        built(table, tmp_path / "out")
    assert built(table, tmp_path / "out", "as_split=train").count("train") == 4


def test_puzzles_may_share_a_panel_if_the_user_says_so_but_never_all(tmp_path):
    own = {"train": "abc", "test": "cd"}
    rows = [
        {"id": split + name, "image_0": "panel.png", "image_1": f"{name}.png", "split": split}
        | {"question": "Which?", "answer": name}
        for split, names in own.items()
        for name in names
    ]
    with pytest.raises(UserError, match="leak_by=row"):
        built(table := save_table(tmp_path / "t.csv", rows), tmp_path / "out")
    assert ids(built(table, tmp_path / "out", "leak_by=row"), "train") == ["traina", "trainb"]


def test_held_out_rows_never_demonstrate_each_other(tmp_path):
    for name, rows in (("train", question_rows(9)[:3]), ("test", question_rows(9)[3:])):
        save_table(tmp_path / name / f"{name}.csv", rows)
    alone = built(tmp_path / "test" / "test.csv", tmp_path / "alone")
    assert [episode.demonstrations for episode in alone.episodes("test")] == [()] * 6
    with pytest.raises(UserError, match="only 0 training rows"):
        built(tmp_path / "test" / "test.csv", tmp_path / "asked", "shots=2")
    sources = {name: {"path": f"{name}/{name}.csv"} for name in ("train", "test")}
    config = save_text(tmp_path / "mix.yaml", yaml.dump({"sources": sources, "shots": 2}))
    episodes = built(config, tmp_path / "both").episodes("test")
    assert {s.id for episode in episodes for s in episode.demonstrations} == {"r0", "r1", "r2"}


def test_a_test_image_is_not_trained_on_as_a_fixed_demonstration(tmp_path):
    rows = question_rows(6, pictures=5)
    rows[1]["demonstrations"] = rows[4]["demonstrations"] = "r0"
    rows[4]["split"] = rows[5]["split"] = "test"
    dataset = built(save_table(tmp_path / "t.csv", rows), tmp_path / "out", "shots=0")
    assert (ids(dataset, "train"), ids(dataset, "test")) == (["r2", "r3"], ["r4", "r5"])
    assert {e.query.id: e.fixed for e in dataset.episodes("test")} == {"r4": True, "r5": False}


@pytest.mark.parametrize("form", ["messages", "sharegpt", "webdataset", "mic"])
def test_an_exports_held_out_demonstrations_are_no_leak(tmp_path, form):
    dataset = built(split_table(tmp_path, ["train"] * 4 + ["test"] * 3), tmp_path / "a", "shots=2")
    out = tmp_path / "export"
    export_mic(dataset, out) if form == "mic" else export_data(dataset, out, form)
    again = built(out, tmp_path / "b", *(["kind=mic"] if form == "mic" else []))
    assert (again.count("train"), again.count("test")) == (4, 3)


def test_one_image_in_two_classes_is_refused_or_left_out_of_both(tmp_path):
    root = class_folders(tmp_path / "in", classes=2, pictures=2)
    save_image(root / "kind_0" / "both.png", 7)
    save_image(root / "kind_1" / "both.bmp", 7)
    with pytest.raises(UserError, match=r"both\.png: it is labelled 'kind 0'.*both\.bmp"):
        built(root, tmp_path / "out")
    assert built(root, tmp_path / "out", "on_error=skip").count("train") == 4


def test_an_n_way_demonstration_is_never_of_the_querys_group(tmp_path):
    rows = [{"image": f"{n}.png", "label": f"k{n % 2}", "group": f"g{n // 6}"} for n in range(12)]
    table = save_table(tmp_path / "t.csv", rows)
    for episode in built(table, tmp_path / "out", "ways=2", "shots=3").episodes("train"):
        groups = [sample.group for sample in episode.demonstrations]
        assert len(groups) == 6 and episode.query.group and episode.query.group not in groups
    with pytest.raises(UserError, match="3 in one group, and needs 4 outside it"):
        built(table, tmp_path / "more", "ways=2", "shots=4")


def known(images, *names):
    """Which of these table images, given as PIL objects, are in an `ImageSet`."""
    bank = ImageBank()
    return [name for name in names if images.holds(bank, bank.add(image(f"{name}.png")))]


def test_a_data_set_in_any_form_lists_its_training_images(tmp_path):
    dataset = built(split_table(tmp_path, ["train"] * 3 + ["test"] * 2), tmp_path / "out")
    export_data(dataset, tmp_path / "export", "webdataset")
    for place in ("out", "export", "export/*.tar"):
        assert known(open_dataset(f"{tmp_path}/{place}").training_images(), *"01234") == [*"012"]


def test_a_first_release_data_set_lists_its_training_images():
    folder, bank = STORED / "v1-commands", ImageBank()
    images = Dataset(folder / "classes").training_images()
    assert all(images.holds(bank, bank.add(path)) for path in folder.glob("in/classes/*/*.png"))
    assert not known(images, "other")


def test_stored_lists_of_training_images_open():
    folder = STORED / "v1-training-images"
    for images in (
        Dataset(folder / "data").training_images(),
        checkpoint.read_training_images(folder / "checkpoint"),
    ):
        colours = [Image.new("RGB", (2, 1), colour) for colour in ("red", "lime", "blue")]
        bank = ImageBank()
        assert [images.holds(bank, bank.add(colour)) for colour in colours] == [True, True, False]
        assert hashlib.sha256(b"(2, 1)" + bytes([255, 0, 0] * 2)).hexdigest() in images


def test_a_checkpoint_knows_the_training_images_of_every_run_before_it(world, tmp_path):
    built(split_table(tmp_path / "a", ["train", "train", "test", "test"]), tmp_path / "first")
    built(split_table(tmp_path / "b", ["test", "test", "train", "test"]), tmp_path / "second")
    run(world, tmp_path / "first", tmp_path / "one", "batch_size=2")
    run(world, tmp_path / "second", tmp_path / "two", "batch_size=2", f"init={tmp_path / 'one'}")
    one, two = (checkpoint.find_checkpoint(tmp_path / name) for name in ("one", "two"))
    assert known(checkpoint.read_training_images(one), *"0123") == [*"01"]
    assert known(checkpoint.read_training_images(two), *"0123") == [*"012"]
    for damage in (alter, remove):
        damage(two / checkpoint.TRAINING_IMAGES)
        with pytest.raises(UserError, match="is missing or was altered"):
            checkpoint.read_training_images(two)
    assert not checkpoint.read_training_images(checkpoint.find_checkpoint(STORED / "v1" / "run"))


def test_a_run_from_an_export_inherits_its_training_images(world, tmp_path):
    built(split_table(tmp_path / "a", ["train", "test"]), tmp_path / "data")
    shutil.copytree(STORED / "v1" / "export", base := tmp_path / "export")
    record = json.loads((base / checkpoint.EXPORT_INFO).read_text())
    earlier = ImageSet.of([pixel_hash(image("2.png"))])
    record["training_images"] = checkpoint.write_training_images(base, earlier)
    save_text(base / checkpoint.EXPORT_INFO, json.dumps(record))
    start = "model.assemble=null", f"model.pretrained={base}", "model.image_size=16"
    out = run(world, tmp_path / "data", tmp_path / "run", "batch_size=2", *start)
    assert known(checkpoint.read_training_images(checkpoint.find_checkpoint(out)), *"012") == [
        *"02"
    ]


def test_an_unfinished_run_must_be_named_by_its_checkpoint():
    with pytest.raises(UserError, match=r"unfinished: step 2 of 4.*step-00000002"):
        checkpoint.find_checkpoint(STORED / "v1" / "unfinished")


def test_an_earlier_releases_other_draws_are_not_mixed_with_ours(tmp_path, monkeypatch):
    shutil.copytree(STORED / "v1-commands", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("mmicl_data.build.storing.derive_seed", lambda *parts: 1)
    with pytest.raises(UserError, match="an earlier release's draw"):
        built(tmp_path / "in" / "t.csv", tmp_path / "data", "shots=1", "limit=6")
