"""Validating the settings of a command or a call against the real classes, with no work done.

Each check takes the name of what is to be run, and `key=value` words. Stand-ins for a user's
files are made in the working folder.
"""

from pathlib import Path
from unittest.mock import patch

import pandas

from helpers import class_folders, question_rows, save_table, save_text
from mmicl.io.config import load_config, parse_overrides, preset_names, resolve, validate
from mmicl.predictors.loading import model_config
from mmicl.recipes import capacity, running
from mmicl.recipes.kinds import kind_of
from mmicl.training.config import load_training
from mmicl_data.build.inputs import load_data_config
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.running.suites import Suite


def stand_in(name):
    """A small table or small class folders, by the name's suffix."""
    path = Path("stand-ins", Path(name).name)
    if path.suffix == ".xlsx":
        pandas.read_csv(stand_in("table.csv")).to_excel(path, index=False)
    elif path.suffix:
        path = save_table(path.with_suffix(".csv"), question_rows(3))
    elif not path.exists():
        class_folders(path, classes=5, pictures=6)
    return str(path)


def check_model(name, changes):
    is_the_users = name.isupper() or "/" in name
    assert is_the_users or name in preset_names("model"), f"{name} is not a model's preset"
    if "://" not in name:
        model_config("smolvlm" if is_the_users else name, None, changes)


def check_build(source, words):
    load_data_config(source if source in preset_names("data") else stand_in(source), words)


def check_training(config, words):
    training = load_training(config, words, {"data": "", "out": ""})
    if benchmark := training.benchmark:
        check_evaluation(benchmark.name, benchmark.settings)


def check_evaluation(name, words):
    changes = parse_overrides(words)
    if name == "SUITE.yaml":
        save_text(Path(name), "runs: {table: {}}")
    if name in preset_names("suites") or name.endswith(".yaml"):
        load_config(Suite, name, "suites").benchmarks(Path(), changes)
    else:
        validate(find_benchmark(name), changes | {"data": ""})


def check_recipe(name, words):
    changes = parse_overrides(words)
    if "data" in changes and kind_of(resolve(name, "recipes"), name) in ("quickstart", "adapt"):
        changes["data"] = stand_in("classes")  # These cannot be checked without their data.
    _, recipe, out = running._load(name, changes, None)
    # What a model can take is known only after downloading its tokenizer.
    with (
        patch.object(capacity, "check"),
        patch.object(capacity, "pixels", lambda model, resolution: resolution**2),
        patch("mmicl.models.chat.layout.fitted_layout", lambda model, sizes: model),
    ):
        recipe.check(out)
