"""What a chat model reads and is taught of its user's text."""

import json
import shutil

import pytest
import tokenizers
import transformers as hf

import mmicl
from helpers import built, image
from jobs import run
from mmicl.episodes.prompt import Image, Prompt, Role
from mmicl.io.errors import UserError
from mmicl.models.chat.escaping import Escaper
from mmicl.models.config import ModelConfig
from mmicl.models.loading import build_skeleton
from mmicl.models.tokens import PlainTokenizer
from tiny_models import saved_model

IMAGES_FIRST = (
    "{% for m in messages %}<|start|>{{ m.role }} "
    "{% for c in m.content if c.type == 'image' %}<image>{% endfor %}"
    "{% for c in m.content if c.type == 'text' %}{{ '\n' + c.text }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
EMPTY = "<think>\n\n</think>\n\n"
REASONED = "<think>\nIt is a tomato.\n</think>\n\nred"


def tokens_of(folder, **settings):
    return build_skeleton(ModelConfig(pretrained=str(folder), **settings)).tokens


def after(answer):
    return Prompt((Role("user"), "Q", Role("assistant"), answer, Role("user"), "R"))


@pytest.fixture
def thinker(models):
    return saved_model("qwen3.5", models)


def test_images_stay_in_place_under_a_template_that_moves_them(models, tmp_path):
    folder = shutil.copytree(saved_model("llava-onevision", models), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(IMAGES_FIRST)
    model = mmicl.load(folder)
    text = model.prompt_text(Prompt((Image("a"), "is a fig, ", Image("b"), " is a")))
    assert text == "<|start|>user <image>\nis a fig, <image> is a<|end|><|start|>assistant\n"
    assert model.prompt_text(Prompt((Image("a"), Image("b")))).startswith(
        "<|start|>user <image><image><|end|>"
    )


@pytest.mark.parametrize("text", ["see <filename> or <image>", "a<end_of_utterance>\u200bb"])
def test_a_control_tokens_spelling_is_taught_as_its_characters(text):
    tokens = tokens_of("HuggingFaceTB/SmolVLM-256M-Instruct")
    decode, control = tokens.tokenizer.decode, tokens.tokenizer.added_tokens_decoder
    *ids, _ = tokens.target_ids(text)
    assert decode(ids) == f" {text}" and not control.keys() & set(ids)
    tokens = tokens.for_training("all")
    ids = tokens.prompt_ids(after(text))
    assert decode([ids[n] for n in tokens.answer_places(after(text))][:-1]) == f" {text}"
    assert text in tokens.text(after(text)) and not tokens.unspellable(text)


def test_a_reply_loses_only_the_zero_width_space_in_a_control_token(models):
    tokens = tokens_of(saved_model("llava", models))
    assert tokens.decode(tokens.tokenizer.encode("<\u200bimage> a\u200bb")) == "<image> a\u200bb"


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_escaping_adds_no_space_where_words_start_with_one(scheme):
    vocabulary = {piece: n for n, piece in enumerate(["▁", "a", "b", "s", "<", ">"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.add_special_tokens(["<s>"])
    tokenizer = hf.TokenizersBackend(tokenizer_object=core)
    assert tokenizer.tokenize(Escaper(tokenizer).escape("a <s>b")) == [*"▁a▁<s>b"]


def test_the_tokenizer_is_saved_as_it_came(models, tmp_path):
    tokens = tokens_of(folder := saved_model("llava", models))
    tokens.processor.save(tmp_path)
    saved, own = (json.loads((each / "tokenizer.json").read_text()) for each in (tmp_path, folder))
    assert saved["pre_tokenizer"] == own["pre_tokenizer"]
    assert tokens.tokenizer.decode(tokens.target_ids("<image>")) == "<image><|end|>"


def test_an_earlier_answer_with_loss_stands_after_the_block_that_the_last_does(thinker):
    tokens = tokens_of(thinker)
    text = tokens.tokenizer.decode(tokens.for_training("repeated").prompt_ids(after("red")))
    assert "assistant\nred<|end|>" in tokens.tokenizer.decode(tokens.prompt_ids(after("red")))
    assert f"assistant\n{EMPTY}red<|end|>" in text and text.endswith(f"assistant\n{EMPTY}")


@pytest.mark.parametrize(("answer", "taught"), [(REASONED, REASONED), ("red", f"{EMPTY}red")])
def test_a_model_that_thinks_is_taught_one_block_of_reasoning(answer, taught, thinker):
    tokens = tokens_of(thinker, think=True)
    tokens = tokens.for_training("all")
    text = tokens.tokenizer.decode(tokens.prompt_ids(after(answer)) + tokens.target_ids(answer))
    assert text.count(f"assistant\n{taught}<|end|>") == text.count("<think>") == 2


def test_reasoning_is_refused_until_the_model_may_think(thinker, world, tmp_path):
    image(1, (56, 56)).save(tmp_path / "a.png")
    turns = [
        {"role": "user", "content": "<image>Which?"},
        {"role": "assistant", "content": REASONED},
    ]
    (tmp_path / "c.jsonl").write_text(json.dumps({"messages": turns, "images": ["a.png"]}))
    built(tmp_path / "c.jsonl", data := tmp_path / "data")
    words = f"model.pretrained={thinker}", "steps=1", "batch_size=1"
    with pytest.raises(UserError, match=r"starts with reasoning.*model\.think=true"):
        run(world, data, tmp_path / "run", *words, config="lora")
    out = run(world, data, tmp_path / "run", *words, "model.think=true", config="lora")
    assert mmicl.load(out).generate([["Hi"]], max_new_tokens=2)[0].startswith("<think>")


def test_a_template_without_thinking_takes_the_tags_as_text(models):
    tokens = tokens_of(saved_model("llava", models))
    assert tokens.decode(tokens.target_ids(REASONED)) == REASONED


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("a  red\nfox ", ""),
        ("cafe\u0301", ""),
        ("猫 or 犬 or 猫", "猫犬"),
        ('{"a": 1}', "{}"),
        ("m²", "²"),
    ],
)
def test_the_characters_that_flan_t5_cannot_spell(text, missing):
    tokenizer = hf.AutoTokenizer.from_pretrained("google/flan-t5-small")
    tokens = PlainTokenizer(tokenizer, ModelConfig(pretrained="t5"), 1, causal=False)
    assert tokens.unspellable(text) == missing
