"""A stock peft adapter as a model: it equals peft's own, or is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import mmicl
from helpers import image, save_json
from jobs import run
from mmicl.episodes.prompt import Image, Prompt, Role
from stock_loop import Stock, processor_of
from tiny_models import saved_model

SHOWN, ANSWERS = image(1), ["a fig", "no"]
LORA = {"r": 2, "init_lora_weights": False}
ADAPTERS = {
    "vision too": peft.LoraConfig(**LORA, target_modules=["q_proj", "v_proj"], use_rslora=True),
    "tied head": peft.LoraConfig(**LORA, target_modules=["lm_head"], modules_to_save=["norm"]),
    "tied pair": peft.LoraConfig(**LORA, target_modules=["embed_tokens"], ensure_weight_tying=True),
    "dora": peft.LoraConfig(
        **LORA, target_modules=["up_proj"], use_dora=True, trainable_token_indices=[64, 65]
    ),
    "ia3": peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
    "loha": peft.LoHaConfig(r=2, target_modules=["o_proj"]),
    "lokr": peft.LoKrConfig(r=2, target_modules=["o_proj"]),
}


def tune(base, folder, kind="vision too"):
    """Saves an adapter, and returns peft's own scores with it."""
    torch.manual_seed(0)
    load = hf.AutoModelForImageTextToText.from_pretrained
    tuned = peft.get_peft_model(load(base), ADAPTERS[kind])
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    stock = Stock(None, processor_of(base), peft.PeftModel.from_pretrained(load(base), folder))
    theirs = [stock.score([("user", SHOWN, "What?")], answer) for answer in ANSWERS]
    return pytest.approx(theirs, abs=2e-4, rel=1e-6)


def scores(name, **settings):
    prompt = Prompt((Role("user"), Image("shown"), "What?"))
    model = mmicl.load(name, precision="fp32", **settings)
    return model.score_prompts([prompt], [ANSWERS], lambda _: SHOWN)[0]


@pytest.fixture(scope="module")
def base(models):
    """Its output head is tied to its embeddings."""
    return saved_model("gemma3", models)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft") / "tuned"
    return folder, tune(base, folder)


@pytest.fixture
def changed(tuned, tmp_path):
    def change(**settings):
        folder = shutil.copytree(tuned[0], tmp_path / "changed")
        path = folder / "adapter_config.json"
        save_json(path, json.loads(path.read_text()) | settings)
        return folder

    return change


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", list(ADAPTERS)[1:])
def test_scores_equal_pefts(kind, base, tmp_path):
    expected = tune(base, tmp_path, kind)
    assert scores(tmp_path, family="stock") == expected


def test_it_is_evaluated_trained_and_exported(base, tuned, world, data, tmp_path):
    folder, expected = tuned
    assert scores(folder) == expected and scores(base) != expected
    mmicl.export(folder, tmp_path / "merged")
    assert scores(tmp_path / "merged") == expected
    start = f"model.pretrained={folder}", "steps=1", "optimizer.lr=1e-9"
    assert scores(run(world, data, tmp_path / "run", *start, config="lora")) == expected
    with pytest.raises(mmicl.UserError, match="started from the peft adapter"):
        mmicl.export(tmp_path / "run", tmp_path / "adapter", form="adapter")


def test_its_own_template_and_a_base_beside_it_are_found(base, changed, tmp_path):
    shutil.copytree(base, tmp_path / "models" / "base")
    folder = changed(base_model_name_or_path="models/base")
    template = (base / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text("Tuned. " + template)
    assert mmicl.load(folder).prompt_text(Prompt(("Hi",))).startswith("Tuned. ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "type PROMPT_TUNING"),
        ({"alora_invocation_tokens": [5]}, "with alora_invocation_tokens"),
        ({"newer_trick": True}, "sets newer_trick"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, "peft adapter.*/gone/base"),
        ({"target_modules": ["q_proj"]}, "unexpected adapter keys"),
        ({"r": 3}, "size mismatch"),
    ],
)
def test_what_would_not_run_exactly_is_refused(changed, settings, message):
    with pytest.raises(mmicl.UserError, match=message):
        mmicl.load(changed(**settings))


def test_missing_and_pickled_weights_are_refused(changed):
    weights = changed() / "adapter_model.safetensors"
    save_file({name: t.clone() for name, t in list(load_file(weights).items())[1:]}, weights)
    with pytest.raises(mmicl.UserError, match="missing adapter keys"):
        mmicl.load(weights.parent)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(mmicl.UserError, match=r"\.bin files are not loaded"):
        mmicl.load(weights.parent)
