"""The files from which stock `AutoProcessor` feeds a BLIP export as mmicl does."""

import copy
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from PIL import Image

from mmicl.io.files import to_json, write_bytes
from mmicl.models import weights
from mmicl.models.tokens import PlainTokenizer

QFORMER_TOKENIZER = "qformer_tokenizer"
_UNUSED_READER = "instruction_tokenizer"
READER_FOLDERS = (_UNUSED_READER, QFORMER_TOKENIZER)
CLS_SEP = [101, 102]
_SLOT = "<image>"
"""The stock processors know a slot by no other name."""


def load_reader(folder: Path) -> Any:
    """The tokenizer for the Q-Former's instructions, if a model has one of its own."""
    for name in READER_FOLDERS:
        tokenizer = (folder / name).is_dir() and weights.load_tokenizer(folder / name)
        if tokenizer and tokenizer.encode("a", add_special_tokens=False):
            return tokenizer
    return None


def save(folder: Path, family: str, tokens: PlainTokenizer, reader: Any) -> None:
    """`family` starts the names of the stock classes. `reader` is as from `load_reader`."""
    config, tokenizer = tokens.config, copy.deepcopy(tokens.tokenizer)
    gap = [f"<unused{number}>" for number in range(len(tokenizer), tokens.slot_id)]
    ours = ["<slot>", *(f"<image{number}>" for number in range(config.proxies))]
    tokenizer.add_tokens(gap + ours[max(0, len(tokenizer) - tokens.slot_id) :], special_tokens=True)
    if family == "InstructBlip" and config.qformer_text == "instruction":
        (reader or tokens.tokenizer).save_pretrained(folder / QFORMER_TOKENIZER)
    elif family == "InstructBlip":
        _deaf_reader(cls_sep=config.qformer_text == "empty").save_pretrained(
            folder / QFORMER_TOKENIZER
        )
        if reader:
            reader.save_pretrained(folder / _UNUSED_READER)
    tokenizer.save_pretrained(folder)
    _swap_names(folder, _SLOT, tokenizer.convert_ids_to_tokens(tokens.slot_id))
    if family == "InstructBlip" and config.qformer_text == "none":
        # No ids at all would become a tensor of floats. So the processor pads to each tokenizer's
        # limit: the Q-Former's to one masked token, and the prompt's, which has none, not at all.
        path, padding = folder / "tokenizer_config.json", {"padding": "max_length"}
        saved = json.loads(path.read_bytes()) | padding | {"model_max_length": int(1e30)}
        write_bytes(path, to_json({key: saved[key] for key in saved if key != "max_length"}))
    pixels = {
        "image_processor_type": "BlipImageProcessor",
        "size": {"height": config.image_size, "width": config.image_size},
        "resample": Image.Resampling.BICUBIC.value,
        "image_mean": config.image_mean,
        "image_std": config.image_std,
    }
    write_bytes(folder / "preprocessor_config.json", to_json(pixels))
    settings = {"processor_class": f"{family}Processor", "num_query_tokens": tokens.slots}
    write_bytes(folder / "processor_config.json", to_json(settings))


def _deaf_reader(*, cls_sep: bool) -> Any:
    """A tokenizer that drops the instruction, which the stock processor always hands on."""
    first, last = CLS_SEP
    names = {0: "[PAD]", first: "[CLS]", last: "[SEP]"}
    vocabulary = {names.get(number, f"[unused{number}]"): number for number in range(last + 1)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    core.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"[\s\S]"), "")
    if cls_sep:
        core.post_processor = tokenizers.processors.BertProcessing(
            ("[SEP]", last), ("[CLS]", first)
        )
    return transformers.TokenizersBackend(
        tokenizer_object=core,
        pad_token="[PAD]",
        model_max_length=len(CLS_SEP) if cls_sep else 1,
        split_special_tokens=True,
    )


def _swap_names(folder: Path, one: str, other: str) -> None:
    """Exchange two tokens' spellings in a saved tokenizer. Either may be absent."""

    def swapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {swapped(key): swapped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [swapped(item) for item in value]
        return {one: other, other: one}.get(value, value)

    for path in folder.glob("*token*.json"):
        write_bytes(path, to_json(swapped(json.loads(path.read_bytes()))))
