import pytest

from helpers import save_json, save_text
from mmicl.io.config import load_config, parse_yaml, preset_names, read_yaml
from mmicl.io.errors import UserError
from mmicl.io.files import Folder
from mmicl.training.config import TrainConfig

PLACES = ["data=d", "out=o"]


def train_config(*overrides, source="tiny-stage1"):
    return load_config(TrainConfig, source, "train", [*PLACES, *overrides])


def test_a_fixed_number_of_values_may_be_written_with_commas():
    config = train_config("optimizer.betas=0.8,0.99", "model.image_mean=0.1,0.2,0.3")
    assert (config.optimizer.betas, config.model.image_mean) == ((0.8, 0.99), (0.1, 0.2, 0.3))


def test_overrides_reach_into_presets():
    config = train_config("model.max_tokens=99", "optimizer.lr=5e-5", "deepspeed=zero2-offload")
    assert (config.model.max_tokens, config.model.image_size) == (99, 32)
    assert (config.optimizer.lr, config.zero_stage) == (5e-5, 2)


@pytest.mark.parametrize("name", preset_names("train"))
def test_every_training_preset_is_valid(name):
    assert train_config("model=tiny", source=name).trainable


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "Did you mean 'lr'"),
        ("steps=many", "steps: Input should be a valid integer"),
        ("model=tinny", "Did you mean 'tiny'"),
        ("precision=fp16", "fp16 is not supported"),
        ("steps", "Expected key=value"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        train_config(override)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp16": {"enabled": True}}, "fp16 is not supported"),
        ({"gradient_accumulation_steps": 4}, "set micro_batch_tokens"),
    ],
)
def test_a_deepspeed_file_cannot_contradict_our_settings(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_config(f"deepspeed={save_json(tmp_path / 'ds.json', settings)}")


def test_yaml_runs_no_code_and_does_not_explode(tmp_path):
    with pytest.raises(UserError, match="not valid YAML"):
        read_yaml(save_text(tmp_path / "a.yaml", "a: !!python/object/apply:os.getcwd []"))
    lines = ["a0: &a0 [1]", *(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]" for i in range(1, 12))]
    with pytest.raises(UserError, match="more than"):
        parse_yaml("\n".join(lines), "aliases")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    folder = Folder(tmp_path)
    folder.write("a", b"old")
    with pytest.raises(KeyboardInterrupt), folder.create("a") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert (folder.names(), folder.read("a")) == (["a"], b"old")


def test_storage_that_fails_is_named(monkeypatch):
    def down(*_):
        raise RuntimeError("No credentials")

    monkeypatch.setattr((folder := Folder("memory://bucket")).fs, "exists", down)
    with pytest.raises(UserError, match="memory://bucket cannot be reached: No credentials"):
        folder.names()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    save_json(tmp_path / "a.json", {"format": "x", "version": 2})
    with pytest.raises(UserError, match="Upgrade"):
        Folder(tmp_path).read_record("a.json", "x")
