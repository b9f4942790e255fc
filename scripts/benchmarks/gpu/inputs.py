"""What the GPU check runs on: generated episodes, and random models saved as the hub holds them."""

import json
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers as hf
from measuring import write_table
from PIL import Image

from mmicl.episodes.prompt import render
from mmicl.models import weights
from mmicl.shards.reader import Dataset
from mmicl_data.build.inputs import load_data_config
from mmicl_data.build.pipeline import build

_SMALL = {"hidden_size": 32, "intermediate_size": 64}
_SMALL_STACK = _SMALL | {"num_attention_heads": 2, "num_hidden_layers": 2}
XL: dict[str, dict[str, dict[str, Any]]] = {
    "full": {
        "vision": {},  # The defaults are those of ViT-g and of Salesforce's Q-Former.
        "qformer": {"vocab_size": 30523},
        "text": {"vocab_size": 32128, "d_model": 2048, "d_kv": 64, "d_ff": 5120}
        | {"num_layers": 24, "num_heads": 32},
    },
    "tiny": {
        "vision": _SMALL_STACK | {"image_size": 28},
        "qformer": _SMALL_STACK | {"vocab_size": 128},
        "text": {"vocab_size": 1100, "d_model": 32, "d_kv": 16, "d_ff": 64}
        | {"num_layers": 1, "num_heads": 2},
    },
}
CHAT: dict[str, dict[str, dict[str, Any]]] = {
    "full": {
        "vision": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
        | {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]},
        "text": {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144}
        | {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8},
    },
    "tiny": {
        "vision": _SMALL
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        "text": _SMALL_STACK | {"vocab_size": 1100, "num_key_value_heads": 1},
    },
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}"
    "{% if c.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = [a + b + c for a in "bdfgklmn" for b in "aeiou" for c in "prst"]


def write_episodes(folder: Path, count: int, size: tuple[int, int]) -> None:
    """`table.csv`, and in `episodes` a 4-shot episode for each of its images.

    There are only three answers, so that a few steps lower the loss of a random model.
    """
    folder.mkdir(parents=True)
    words, cells = random.Random(0), np.random.default_rng(0)
    rows = []
    for number in range(count):
        small = Image.fromarray(cells.integers(256, size=(6, 8, 3), dtype=np.uint8))
        small.resize(size, Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
        question = " ".join(words.choices(_WORDS, k=words.randint(4, 20)))
        rows.append([f"{number}.jpg", f"What {question}?", f"{words.choice(_WORDS[:3])} kit"])
    table = write_table(folder / "table.csv", rows)
    build(load_data_config(str(table), ["shots=4", "workers=1"]), folder / "episodes")


def _tokenizer(episodes: Path, special: list[str], **roles: str) -> Any:
    """Learnt from the prompts, so that a word is about one token, as for a real model."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=[*roles.values(), *special],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    prompts = [render(episode).words for episode in Dataset(episodes).episodes("train")]
    core.train_from_iterator([*prompts, "user\nassistant\n", *_WORDS[:3]], trainer)
    return hf.TokenizersBackend(tokenizer_object=core, **roles)


def _random(model_class: Any, config: Any, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return model_class(config).to(torch.bfloat16)


def write_xl(folder: Path, size: str, episodes: Path, device: torch.device) -> int:
    """An InstructBLIP without dropout, so that runs can be compared. Returns its size."""
    sizes = XL[size]
    t5 = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "dropout_rate": 0.0}
    config = hf.InstructBlipConfig(
        vision_config=sizes["vision"] | {"initializer_range": 0.02},
        qformer_config=dict(sizes["qformer"]),
        text_config=sizes["text"]
        | t5
        | {"tie_word_embeddings": False, "decoder_start_token_id": 0},
    )
    model = _random(hf.InstructBlipForConditionalGeneration, config, device)
    head = model.language_model.lm_head  # Apart from the input table, as in Flan-T5.
    head.weight = torch.nn.Parameter(torch.randn_like(head.weight) * head.in_features**-0.5)
    torch.nn.init.normal_(model.query_tokens)
    weights.save_pretrained(model, folder)
    _tokenizer(episodes, [], pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    return weights.count(model)


def copy_with_dropout(folder: Path, copy: Path) -> None:
    """The same InstructBLIP with Flan-T5's dropout, for timing."""
    copy.mkdir()
    config = json.loads((folder / "config.json").read_bytes())
    config["text_config"]["dropout_rate"] = 0.1
    (copy / "config.json").write_text(json.dumps(config))
    for path in folder.iterdir():
        if not (copy / path.name).exists():
            os.link(path, copy / path.name)


def write_chat(folder: Path, size: str, episodes: Path, device: torch.device) -> int:
    """A Qwen3-VL. Returns its size."""
    marks = {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    }
    ends = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    tokenizer = _tokenizer(episodes, ["<|im_start|>", *marks.values()], **ends)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = hf.Qwen3VLConfig(
        vision_config=dict(CHAT[size]["vision"]),
        text_config=CHAT[size]["text"] | {"rope_parameters": rope, "head_dim": 128},
        tie_word_embeddings=True,
        **{name: tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    model = _random(hf.Qwen3VLForConditionalGeneration, config, device)
    weights.save_pretrained(model, folder)
    tokenizer.save_pretrained(folder)
    hf.Qwen2VLImageProcessorPil(patch_size=16).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return weights.count(model)
