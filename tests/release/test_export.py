import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import mmicl
from helpers import image, save_image, save_json, save_text
from jobs import StopAfter, model_words, run
from mmicl.episodes.prompt import Image, Prompt, Role, declare, join_text
from mmicl.episodes.replies import Decoding
from mmicl.io.images.bank import ImageBank
from mmicl.models.running.loop import Arrival, write
from mmicl.release import export as release
from tiny_models import FAMILIES, saved_model

LORA = ["model.lora.rank=2", "trainable=lora,projection", "optimizer.lr=0.02"]
FILES = ("a.jpg", "b.jpg", "query.jpg")
PROMPT = [["What is", image(1), "beside", image(2)]], [["a fig", "no"]]


def run_card(folder):
    """The variables that the card's example leaves. The current folder gets its images."""
    for file in FILES:
        save_image(Path(file), file)
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace('name = "."', f"name = {str(folder)!r}"), variables := {})
    return variables


@torch.no_grad()
def our_logits(model):
    bank, backbone = ImageBank(), model.backbone
    first, second, query = (declare(n, bank.add(Path(file))) for n, file in enumerate(FILES))
    prompt = Prompt(join_text([*first, " cat.\n\n", *second, " dog.\n\n", *query]))
    if model.format.turns:
        asked = "What is this?\nAnswer the question using a single word or phrase."
        turns = [
            (Role("user"), shown[-1], asked, Role("assistant")) for shown in (first, second, query)
        ]
        prompt = Prompt((*turns[0], "cat", *turns[1], "dog", *turns[2][:-1]))
    inputs = model.features.inputs([prompt], backbone.tokens, bank)
    state = backbone.read(inputs, [[[5]]]).answer_states[0]
    return backbone.language_model.get_output_embeddings()(state)


def tensors(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


@pytest.fixture(scope="module", params=FAMILIES)
def tuned(request, world, data, models, tmp_path_factory):
    words = model_words(request.param, models)
    return request.param, run(world, data, tmp_path_factory.mktemp("tuned") / "run", *words, *LORA)


def test_an_export_is_the_trained_model_in_stock_transformers(cli, tuned, tmp_path, monkeypatch):
    family, out = tuned[0], tmp_path / "export"
    cli("export", tuned[1], "--out", out)
    live = mmicl.load(tuned[1])
    assert mmicl.load(out).score(*PROMPT)[0] == pytest.approx(live.score(*PROMPT)[0], abs=1e-4)
    texts = (path.read_text() for path in out.iterdir() if path.suffix in (".json", ".md"))
    assert not any(str(tmp_path.parent) in text for text in texts)
    if family == "qwen2":  # Its stock processor needs torchvision.
        return
    if family != "llava":  # Its card goes through the stock processor.
        assert_stock_processor_and_generate_agree(out, live)
    monkeypatch.chdir(tmp_path)
    card = run_card(out)
    start = (
        {} if family not in ("t5", "instruction") else {"decoder_input_ids": torch.tensor([[0]])}
    )
    theirs = card["model"](**card["inputs"], **start).logits[0, -1]
    torch.testing.assert_close(theirs, our_logits(live), atol=1e-4, rtol=1e-4)


def assert_stock_processor_and_generate_agree(folder, live):
    """The stock processor puts one image before the text, and before any start token."""
    processor = hf.AutoProcessor.from_pretrained(folder, backend="pil")
    model = hf.AutoModelForImageTextToText.from_pretrained(folder)
    tokens, firsts = live.backbone.tokens, []
    for shown in (image(1), image(2)):
        given = processor(images=shown, text="What is it?", return_tensors="pt")
        prompt = Prompt((Image((bank := ImageBank()).add(shown)), "What is it?"))
        inputs = live.features.inputs([prompt], tokens, bank)
        ids = sorted(inputs.prompts[0], key=lambda token: token != tokens.slot_id)
        assert given.input_ids[0, : len(ids)].tolist() == ids
        inputs = replace(inputs, prompts=given.input_ids.tolist())
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(**given, max_new_tokens=4, **options)
        firsts.append(output.logits[0][0].log_softmax(-1)[:200])
        with torch.no_grad():
            ours = live.backbone(inputs, [[[token] for token in range(200)]])[0]
            writer = live.writer(0, inputs.prompts[0], Decoding(4), None)
            write(live.backbone.batch(), iter([Arrival({0: writer}, live.backbone.embed(inputs))]))
        torch.testing.assert_close(firsts[-1], ours, atol=1e-4, rtol=1e-4)
        assert tokens.decode(output.sequences[0, -len(output.logits) :].tolist()) == writer.reply
    assert not torch.allclose(*firsts, atol=1e-3)


def test_export_import_and_export_give_the_same_tensors(cli, trained, tmp_path):
    cli("export", trained, "--out", tmp_path / "a")
    cli("import", tmp_path / "a", "--out", tmp_path / "b")
    cli("export", tmp_path / "b", "--out", tmp_path / "c")
    first = tensors(tmp_path / "a")
    torch.testing.assert_close(tensors(tmp_path / "c"), first, atol=0, rtol=0)
    assert not torch.equal(
        first["language_model.lm_head.weight"], first["language_model.shared.weight"]
    )
    assert mmicl.load(tmp_path / "c").score(*PROMPT) == mmicl.load(tmp_path / "a").score(*PROMPT)


def test_the_small_form_and_its_card(cli, trained, classes, tmp_path, monkeypatch):
    words = "--model", trained, "--data", classes, "--limit", 10, "--out", tmp_path / "eval"
    results = json.loads(cli("eval", "fewshot", *words, "--json").out)
    cli(
        "export",
        trained,
        "--out",
        tmp_path / "a",
        "--form",
        "small",
        "--results",
        tmp_path / "eval",
    )
    card = (tmp_path / "a" / "README.md").read_text()
    low, high = results["intervals"]["accuracy"]
    assert f"({low:.1f} to {high:.1f})" in card and "4 steps of 4 episodes" in card
    monkeypatch.chdir(tmp_path)
    assert run_card(tmp_path / "a")["model"].score(*PROMPT) == mmicl.load(trained).score(*PROMPT)


@torch.no_grad()
def test_an_adapter_loads_in_peft_and_differs_from_its_base(cli, world, data, models, tmp_path):
    with torch.enable_grad():
        trained = run(world, data, tmp_path / "run", *model_words("llava", models), *LORA)
    for form in ("adapter", "full"):
        cli("export", trained, "--out", tmp_path / form, "--form", form)
    base, merged = map(
        hf.AutoModelForImageTextToText.from_pretrained, (models / "llava", tmp_path / "full")
    )
    inputs = hf.AutoProcessor.from_pretrained(models / "llava")(
        text="<image>", images=image(1), return_tensors="pt"
    )
    assert not torch.allclose(base(**inputs).logits, merged(**inputs).logits, atol=1e-2)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)
    ours = mmicl.load(tmp_path / "adapter", pretrained=str(models / "llava"))
    assert ours.score(*PROMPT) == mmicl.load(trained).score(*PROMPT)


def test_a_wrong_export_is_caught_and_leaves_nothing(cli, world, data, tmp_path, monkeypatch):
    trained = run(world, data, tmp_path / "run", *LORA)

    def forget_to_merge(backbone):
        for name, module in list(backbone.named_modules()):
            if hasattr(module, "lora_A"):
                backbone.set_submodule(name, module.base_layer)

    monkeypatch.setattr(release, "merge_lora", forget_to_merge)
    assert "was not kept" in cli("export", trained, "--out", tmp_path / "a", status=1).err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert "already exists" in cli("export", trained, "--out", trained, status=2).err


@pytest.fixture
def original(models, tmp_path):
    """Laid out as MMICL's: `.bin` shards, a grown Q-Former table, no tokenizer."""
    stock = hf.AutoModelForImageTextToText.from_pretrained(saved_model("instructblip", models))
    state, words = stock.state_dict(), "qformer.embeddings.word_embeddings.weight"
    state[words] = torch.cat([state[words], torch.zeros(21, 32)])
    state["qformer.embeddings.position_ids"] = torch.arange(64)[None]
    places = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(state)}
    config = json.loads((models / "instructblip/config.json").read_text())
    config.pop("image_token_index")
    config["text_config"]["max_sequence_length"] = 512
    folder = save_json(tmp_path / "mmicl/config.json", config).parent
    save_json(folder / "pytorch_model.bin.index.json", {"weight_map": places})
    for shard in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == shard}, folder / shard)
    return folder


def test_an_original_checkpoint_imports_answers_and_trains(
    cli, original, models, world, data, tmp_path
):
    base, out = models / "instructblip", tmp_path / "imported"
    assert "has no tokenizer" in cli("import", original, "--out", out, status=2).err
    assert "qformer_text=empty" in cli("import", original, "--out", out, "--tokenizer", base).err
    assert mmicl.load(out).score(*PROMPT) == mmicl.load(base, qformer_text="empty").score(*PROMPT)
    assert mmicl.load(out, qformer_text="none").backbone.config.qformer_text == "none"
    assert json.loads((out / "config.json").read_text())["image_token_index"] == 259
    trained = run(
        world,
        data,
        tmp_path / "run",
        "model.assemble=null",
        f"model.pretrained={out}",
        "model.image_size=null",
    )
    assert mmicl.load(trained).backbone.config.qformer_text == "empty"


@pytest.mark.parametrize(("name", "mode"), [("instructblip", "instruction"), ("blip2", "none")])
def test_salesforce_checkpoints_import(cli, models, tmp_path, name, mode):
    cli("import", saved_model(name, models), "--out", tmp_path / "out")
    expected = mmicl.load(models / name, qformer_text=mode).score(*PROMPT)
    assert mmicl.load(tmp_path / "out").score(*PROMPT) == expected
    assert mmicl.load(models / name).score(*PROMPT) == expected


def test_mmicls_own_tokens_and_empty_instruction_work_in_the_stock_processor(
    cli, original, models, tmp_path
):
    base = shutil.copytree(models / "instructblip", tmp_path / "base")
    hf.ByT5Tokenizer(extra_ids=1).save_pretrained(base / "qformer_tokenizer")
    tokenizer = hf.ByT5Tokenizer(extra_ids=0)
    tokenizer.add_tokens(["图", "<image0>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    cli("import", original, "--out", out := tmp_path / "out", "--tokenizer", base)
    assert_stock_processor_and_generate_agree(out, mmicl.load(base, qformer_text="empty"))
    assert len(mmicl.load(out, qformer_text="instruction").backbone._reader) == 260


def test_a_run_keeps_the_qformer_text_that_it_began_with(world, data, models, tmp_path):
    """Without the setting, the first release trained a stock InstructBLIP with `none`."""
    words = "model.assemble=null", f"model.pretrained={saved_model('instructblip', models)}"
    for name, first in (("old", ["model.qformer_text=none"]), ("new", [])):
        with pytest.raises(SystemExit):
            run(world, data, tmp_path / name, *words, *first, "steps=2", stop=StopAfter(1))
    with pytest.raises(mmicl.UserError, match=r"trained with model\.qformer_text=instruction"):
        run(world, data, tmp_path / "new", *words, "steps=2", "model.qformer_text=none")
    release.export(run(world, data, tmp_path / "old", *words, "steps=2"), tmp_path / "export")
    assert mmicl.load(tmp_path / "export").backbone.config.qformer_text == "none"


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_are_named(cli, original, models, tmp_path):
    def refused(tokenizer=models / "instructblip"):
        return cli(
            "import", original, "--out", tmp_path / "out", "--tokenizer", tokenizer, status=2
        ).err

    shifted = hf.ByT5Tokenizer(extra_ids=0)
    shifted.add_tokens(["<image>", "图", "<image0>"], special_tokens=True)
    shifted.save_pretrained(tmp_path / "shifted")
    assert "<image0> at id 261" in refused(tmp_path / "shifted")
    shard = next(s for s in sorted(original.glob("*.bin")) if "query_tokens" in torch.load(s))
    state = torch.load(shard)
    torch.save(state | {"query_tokens": torch.zeros(1, 9, 32)}, shard)
    assert "query_tokens has shape [1, 9, 32]" in refused()
    torch.save({name: tensor for name, tensor in state.items() if name != "query_tokens"}, shard)
    assert "lacks 1 weights, such as query_tokens" in refused()
    torch.save({"x": Runs(tmp_path / "ran")}, shard)
    assert "more than tensors" in refused()
    shard.unlink()
    assert f"lacks its shard {shard.name}" in refused()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mmicl", "shifted"]


def test_remote_code_does_not_run_unasked(tmp_path):
    save_json(
        tmp_path / "config.json", {"model_type": "x", "auto_map": {"AutoConfig": "own.Config"}}
    )
    save_text(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    save_text(tmp_path / "model.safetensors", "")
    with pytest.raises(mmicl.UserError, match="Cannot load"):
        mmicl.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_card_takes_only_its_own_models_results(cli, world, data, trained, classes, tmp_path):
    cli("export", trained, "--out", tmp_path / "a")
    modes = {path.stat().st_mode for path in (tmp_path / "a").rglob("*") if path.is_file()}
    words = "--model", tmp_path / "a", "--data", classes, "--limit", 4, "--out", tmp_path / "eval"
    cli("eval", "fewshot", *words)
    other = run(world, data, tmp_path / "other", "steps=1")
    given = "--out", tmp_path / "b", "--form", "small", "--results", tmp_path / "eval"
    assert "another model" in cli("export", other, *given, status=2).err
    cli("export", trained, *given)
    card = (tmp_path / "b" / "README.md").read_text()
    assert f"**fewshot on {classes.name}.**" in card and ") | 20.0 |" in card
    assert len(modes) == 1 and "Asked with " in card and "limit=4" in card
    cli("export", tmp_path / "a", "--out", tmp_path / "c", "--results", tmp_path / "eval")
