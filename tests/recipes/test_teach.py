"""The recipe that teaches a chat model: that it learns, its proof, and what it refuses."""

import json
import shlex
import shutil
from collections import Counter
from itertools import product

import pytest
import torch
import transformers as hf
import yaml
from PIL import Image

import mmicl
from helpers import class_folders, save_image, save_lines, save_text
from jobs import StopAfter, log_of
from mmicl.io.config import validate
from mmicl.io.errors import UserError
from mmicl.layouts.folders.class_folders import ClassFolders
from mmicl.layouts.folders.class_questions import ClassQuestions
from mmicl.layouts.rows import Row
from mmicl.models.config import ModelConfig
from mmicl.models.loading import build_skeleton
from mmicl.recipes.running import run
from mmicl.release.export import export
from mmicl.shards.reader import Dataset
from mmicl.training.job import prepare_job
from mmicl.training.loop import train
from mmicl_eval.benchmarks.scoring import read_predictions
from pupil import alike_classes, save_pupil
from tiny_models import saved_model

CLASSES = {"data": {"classes": 1}, "ways": [2, 3, 4], "shots": [1, 2]}
RECIPE = {
    "extends": "teach",
    "tuning": {
        "model": {"lora": {"rank": 64, "alpha": 64, "depth": 1}},
        "batch_size": 12,
        "precision": "fp32",
        "optimizer": {"lr": 3e-3, "schedule": "constant"},
        "validation": {"every": 1000, "episodes": 60},
        "save_every": 1000,
        "unspellable": "skip",  # The pupil's only words are made-up labels.
        "log_to": [],
    },
    "phases": [
        CLASSES | {"steps": 260},
        CLASSES
        | {"steps": 40, "data": {"classes": 9, "questions": 1}}
        | {"train": {"optimizer": {"lr": 1e-3, "schedule": "linear"}}},
    ],
    "evaluate": {"ways": 3, "limit": 300},
    "curves": {"shots": {"shots": [1, 2], "limit": 20}, "ways": {"ways": [2, 4], "limit": 20}},
    "retention": {"limit": 8, "max_new_tokens": 2},
}
BRIEF = [f"phases.{name}.steps=2" for name in ("pairs", "small", "native")]
BRIEF += [
    "phases.recall=null",
    "evaluate.limit=10",
    "curves.shots=null",
    "curves.ways=null",
    "retention.limit=2",
]
BRIEF += ["tuning.validation.episodes=2", "tuning.log_to=[]", "retention.max_new_tokens=1"]


def brief(*left_out):
    """`BRIEF`, without these phases."""
    kept = [word for word in BRIEF if not word.startswith(tuple(f"phases.{n}." for n in left_out))]
    return [*kept, *(f"phases.{name}=null" for name in left_out)]


def trainer(world, stops=()):
    """Trains in this process. The trainings whose numbers are in `stops` stop after one step."""
    launched = []

    def launch(config, overrides, ranks):
        launched.append(job := prepare_job(config, overrides))
        train(job, world, StopAfter(1) if len(launched) in stops else None)

    return launch, launched


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("teach")
    save_pupil(home / "pupil"), alike_classes(home / "classes", 100, 6)
    return home


@pytest.fixture(scope="module")
def taught(home, world):
    recipe = RECIPE | {"model": {"pretrained": str(home / "pupil")}}
    save_text(home / "recipe.yaml", yaml.safe_dump(recipe))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmicl.api.train._launch", trainer(world)[0])
        return run(home / "recipe.yaml", home / "out", data=home / "classes").path


def test_a_tiny_model_learns_from_its_context_and_its_controls_stay_at_chance(taught):
    summary = json.loads((taught / "summary.json").read_text())
    assert (summary["n"], summary["classes"]) == (300, 20)
    assert summary["chance"] == pytest.approx(1 / 3)
    assert summary["accuracy"] > 0.75 and summary["accuracy_nearest_neighbour"] > 0.95
    for control in ("before", "shuffled_labels", "shuffled_images"):
        assert summary[f"accuracy_{control}"] == pytest.approx(1 / 3, abs=0.1)
    assert 0 <= summary["retention_before"] <= 1 and 0 <= summary["retention_after"] <= 1
    page = (taught / "report.html").read_text()
    for part in ("clearly beats chance", "What did it forget?", "by shots and by ways", "None of"):
        assert part in page


def test_only_answers_that_repeat_an_earlier_one_carry_loss(cli, taught):
    data = taught / "episodes" / "phase1"
    readings = json.loads(cli("inspect", data, "--model", taught, "episodes=20", "--json").out)
    for reading, episode in zip(readings["prompts"], Dataset(data).episodes("train"), strict=False):
        said = [episode.shown(s.answers[0]) for s in (*episode.demonstrations, episode.query)]
        repeated = [word for place, word in enumerate(said) if word in said[:place]]
        assert [span.removesuffix("<end>").strip() for span in reading["loss"]] == repeated


def test_each_phase_is_validated_from_step_0_and_starts_from_the_one_before(taught):
    first, second = (
        [json.loads(line) for line in (taught / "train" / name / "metrics.jsonl").open()]
        for name in ("phase1", "phase2")
    )
    assert first[0]["initial_validation_accuracy"] < 0.55 < 0.7 < first[-1]["validation_accuracy"]
    assert second[0]["initial_validation_accuracy"] > 0.7


def test_replayed_questions_take_their_share_and_name_no_held_out_class(taught):
    dataset = Dataset(taught / "episodes" / "phase2")
    episodes = list(dataset.episodes("train"))
    assert Counter(bool(e.demonstrations) for e in episodes) == {True: 432, False: 48}
    named = {option for episode in episodes for option in episode.query.options}
    assert named and named <= set(dataset.manifest.classes["train"])


def test_the_export_follows_made_up_labels_in_stock_transformers(taught, home):
    export(taught, home / "export", "full", "fp32")
    model = hf.AutoModelForImageTextToText.from_pretrained(home / "export")
    processor = hf.AutoProcessor.from_pretrained(home / "export")
    trained = set(Dataset(taught / "episodes" / "phase1").manifest.classes["train"])
    unseen = [
        p for p in sorted((home / "classes").iterdir()) if p.name.replace("_", " ") not in trained
    ]
    user, right = {"role": "user", "content": [{"type": "image"}]}, 0
    for pair in zip(unseen[::2], unseen[1::2], strict=True):
        for labels in (("agenda", "vision"), ("vision", "agenda")):
            said = ({"role": "assistant", "content": [{"type": "text", "text": w}]} for w in labels)
            turns = [*(turn for answer in said for turn in (user, answer)), user]
            files = pair[0] / "0.png", pair[1] / "0.png", pair[0] / "1.png"
            prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
            inputs = processor(text=prompt, images=[*map(Image.open, files)], return_tensors="pt")
            with torch.no_grad():
                scores = model(**inputs).logits[0, -1]
            truth, rival = processor.tokenizer.convert_tokens_to_ids(labels)
            right += bool(scores[truth] > scores[rival])
    assert right >= 0.75 * len(unseen)
    assert str(user) in (home / "export" / "README.md").read_text()


def test_it_carries_on_after_stops_and_asks_about_no_image_that_training_saw(
    world, models, tmp_path, monkeypatch
):
    data = class_folders(tmp_path / "data" / "all", 16, 4).parent
    for name in range(5):  # Each class has four images that training may see, and two others.
        shutil.copytree(data / "all" / f"kind_{name}", data / "few" / f"own_kind_{name}")
        for number in (4, 5):
            save_image(data / "few" / f"own_kind_{name}" / f"{number}.png")
    words = [*brief("native"), f"model.pretrained={saved_model('smolvlm', models)}", f"data={data}"]
    words += ["sources.classes.path=all", "sources.questions.path=all"]
    words += ["class_split.test=0", "test=few", "evaluate.split=all", "phases.pairs.resolution=16"]
    launch, launched = trainer(world, stops=(1, 3))
    monkeypatch.setattr("mmicl.api.train._launch", launch)
    for _ in range(2):
        with pytest.raises(SystemExit):
            run("teach", tmp_path / "out", overrides=words)
    out = run("teach", tmp_path / "out", overrides=words).path
    assert [job.config.out.name for job in launched] == ["pairs", "pairs", "small", "small"]
    assert [job.config.model.max_pixels for job in launched] == [256, 256, None, None]
    assert log_of(out / "train" / "small", "step") == [1, 2]
    assert "None of them is among" in (out / "report.html").read_text()
    before, after = (
        [p.id for p in read_predictions(next(out.glob(f"{name}/predictions/*")))[1]]
        for name in ("eval-before", "eval")
    )
    assert before == after
    shown = Dataset(out / "episodes" / "small").episodes("train")
    leaked = {f"own_{sample.id}" for episode in shown for sample in episode.demonstrations}
    assert any((data / "few" / name).exists() for name in leaked)
    assert not leaked & {asked.partition(":")[2] for asked in after}
    assert mmicl.load(out).trained_weights == mmicl.load(out / "train" / "small").trained_weights


@pytest.mark.parametrize(
    ("classes", "words", "message"),
    [
        (
            6,
            [],
            "has 3 training classes, beside those held out. Add classes, or lower phases.small",
        ),
        (8, [], "has only 4 classes to test on. Add classes, or set evaluate.ways=4"),
        (12, ["model.max_tokens=100"], "phases.pairs: a 2-way 3-shot episode takes"),
        (12, ["model.max_images=9", "curves.more={shots: 2, limit: 5}"], "curves.more: a 5-way"),
        (12, ["curves.more={shots: 4}"], "curves.more=null leaves it out"),
        (12, ["phases.small.data.clases=1"], "Did you mean 'classes'"),
        (12, ["retention.benchmark=mme", "retention.data=absent"], "retention: "),
        (12, ["model=tiny"], "teaches chat models"),
        (12, ["phases.small.resolution=4000"], "phases.small.resolution=null"),
        (12, ["tuning.steps=5"], "Set phases.NAME.steps"),
        (12, ["tuning.init=run"], "model.pretrained=EXPORT"),
        (12, ["tuning.out=elsewhere"], "Leave out out="),
        (12, ["sources.more.path=."], "no phase draws on the source 'more'"),
        (12, ["sources.more.documents=train", "phases.small.data.more=1"], "`documents: {}`"),
        (12, ["sources.classes.weight=2"], "phases.NAME.data.classes"),
        (12, ["evaluate.split=all"], "that the source 'classes' trains on"),
        (12, ["evaluate.class_split.seed=1"], "that the source 'classes' trains on"),
    ],
)
def test_mistakes_stop_it_before_any_work(cli, models, tmp_path, classes, words, message):
    data, model = class_folders(tmp_path / "in", classes, 4), saved_model("smolvlm", models)
    given = [] if "model=tiny" in words else [f"model.pretrained={model}"]
    words = [*given, *BRIEF, *words, "--data", data, "--out", tmp_path / "out"]
    assert message in " ".join(cli("run", "teach", *words, status=2).err.split())
    assert not (tmp_path / "out").exists()


def test_a_proof_on_classes_that_another_folder_trains_on_is_refused(cli, models, tmp_path):
    class_folders(tmp_path / "in" / "all", 16, 4)
    names = [f"Kind_{number}" for number in range(5)]
    for name, number in product(names, range(4)):
        save_image(tmp_path / "in" / "few" / name / f"{number}.png")
    words = [*BRIEF, f"model.pretrained={saved_model('smolvlm', models)}", "class_split.test=0"]
    words += ["sources.classes.path=all", "sources.questions.path=all", "test=few"]
    words += ["evaluate.split=all", "--data", tmp_path / "in", "--out", tmp_path / "out"]
    assert "sources.NAME.leave_out=FILE" in cli("run", "teach", *words, status=2).err
    listed = save_text(tmp_path / "seen.txt", "\n".join(names))
    words += [f"sources.{name}.leave_out={listed}" for name in ("classes", "questions")]
    cli("run", "teach", *words, "--dry-run")


def test_the_commands_of_a_dry_run_teach_and_prove_reading(cli, in_process, models, tmp_path):
    data, out = class_folders(tmp_path / "in" / "caltech101", 12, 4).parent, tmp_path / "out"
    for split in ("train", "test"):
        answer = {"company": "A", "date": "1 May", "address": split, "total": "2"}
        rows = [{"image": f"{split}{number}.png", "answer": answer} for number in range(2)]
        save_lines(data / "receipts" / f"{split}.jsonl", rows)
        for row in rows:
            save_image(data / "receipts" / row["image"])
    words = [word for word in BRIEF if not word.startswith("phases.")]
    words += [f"phases.{name}=null" for name in ("pairs", "small", "rules", "large", "review")]
    words += ["rules=null", "phases.reading.data.operator=0", "phases.reading.steps=4"]
    words += ["documents={train: 10, images: 12, held_out: 3, held_out_images: 12}"]
    words += [f"suite.runs.receipts_{name}=null" for name in ("retrieved", "fewer")]
    words += ["suite.runs.receipts_renamed.selection=random", "suite.max_new_tokens=2"]
    words += ["suite.constrain=false", "controls.limit=10"]
    words += [f"model.pretrained={saved_model('smolvlm', models)}"]
    listed = cli("run", "teach-broad", *words, "--data", data, "--out", out, "--dry-run").out
    assert not out.exists()
    for line in (line for line in listed.splitlines() if line.startswith("mmicl ")):
        cli(*shlex.split(line)[1:])
    summary = json.loads((out / "summary.json").read_text())
    assert summary["n"] == 10 and mmicl.load(out).trained_weights
    asked = {line["line"]: line["n"] for line in summary["suite"]}
    assert asked.items() >= {
        ("All", 3),
        ("Two random examples", 2),
        ("Retrieved, by other keys", 2),
    }
    assert "Fields of real receipts" in (out / "report.html").read_text()
    taught = Dataset(out / "episodes" / "reading").episodes("train")
    assert {episode.query.task for episode in taught} >= {"fields"}


def test_a_suites_folder_that_lacks_a_file_stops_it_too(cli, models, tmp_path):
    class_folders(tmp_path / "in" / "pets", 12, 4), (tmp_path / "in" / "scienceqa").mkdir()
    words = [
        *BRIEF,
        f"model.pretrained={saved_model('smolvlm', models)}",
        "suite.config=in-context",
    ]
    words += ["test=pets", "sources.classes.path=pets", "sources.questions.path=pets"]
    said = cli(
        "run", "teach", *words, "--data", tmp_path / "in", "--out", tmp_path / "out", status=2
    )
    assert "problems.json" in said.err and "suite.runs.scienceqa=null" in said.err


def test_classes_can_be_left_out_and_capped(tmp_path):
    root = class_folders(tmp_path / "pets", 4, 3)
    listed = "\ufeff# set, class\r\npets\tKind_1\tsame\r\n\r\ncars\tkind_2\r\nkind_3\r\n"
    settings = {"path": str(root), "leave_out": str(save_text(tmp_path / "out.txt", listed))}
    rows = list(ClassFolders(**settings, images_per_class=2).read())
    kept = [row.id for row in rows if isinstance(row, Row)]
    assert kept == [f"kind_{name}/{n}.png" for name in (0, 2) for n in (0, 1)] and len(rows) == 12
    save_text(tmp_path / "out.txt", "kind_1\nkind_9\n")
    with pytest.raises(UserError, match=r"out.txt, line 2: .* has no class 'kind_9'"):
        list(ClassFolders(**settings).read())


def test_class_questions_have_true_answers_and_give_none_away(tmp_path):
    rows = list(ClassQuestions(path=str(class_folders(tmp_path, 20, 10))).read())
    for row in rows:
        name = row.id.split("/")[0].replace("_", " ")
        true = "yes" if row.question == f"The image shows: {name}." else "no"
        assert row.answers == ((name,) if row.options else (true,))
    places = Counter(r.options.index(r.answers[0]) for r in rows if len(r.options) == 4)
    assert len(rows) == 400 and len(places) == 4 and min(places.values()) > 25
    assert 80 < sum(row.answers == ("yes",) for row in rows) < 120


def test_adapters_can_leave_out_the_first_layers(models):
    settings = {"pretrained": str(saved_model("smolvlm", models)), "lora": {"depth": 0.5}}
    names = [n for n, _ in build_skeleton(validate(ModelConfig, settings)).named_parameters()]
    assert {name.split(".layers.")[1][0] for name in names if ".lora_" in name} == {"1"}
