"""Turning the original MMICL, InstructBLIP and BLIP-2 checkpoints into an export."""

import pickle
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from mmicl.io.config import validate
from mmicl.io.errors import UserError, note
from mmicl.io.files import PARTIAL, to_json
from mmicl.models.blip.instructblip import published_qformer_text
from mmicl.models.blip.processor import READER_FOLDERS
from mmicl.models.checkpoint import EXPORT_INFO, TRAINING_IMAGES
from mmicl.models.config import ModelConfig
from mmicl.models.hub import SETTINGS, Base, fetch_folder
from mmicl.outputs.owning import check_new_folder
from mmicl.outputs.receipts import RECEIPT, check_unaltered
from mmicl.release.export import export, export_folder

_WORDS = "qformer.embeddings.word_embeddings.weight"
_REDUNDANT = re.compile(
    r".*\.(position_ids|inv_freq)|language_model\.(en|de)coder\.embed_tokens\..*"
)


def import_model(
    source: str, out: Path, tokenizer: str | None, settings: Mapping[str, Any]
) -> float:
    """`tokenizer` names the model whose tokenizer and image settings `source` lacks."""
    check_new_folder(out)
    folder = fetch_folder(source, patterns=[*SETTINGS, TRAINING_IMAGES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = fetch_folder(source, patterns=[*SETTINGS, "*.bin"])
    config = Base(folder, "").read()
    if config.get("model_type") not in ("instructblip", "blip-2"):
        raise UserError(
            f"{source} is not an InstructBLIP or BLIP-2 checkpoint, by its config.json."
        )
    with (
        export_folder(out) as target,
        tempfile.TemporaryDirectory(PARTIAL, dir=target.parent) as name,
    ):
        work = Path(name)
        _copy_settings(folder, work)
        if tokenizer:
            _copy_settings(fetch_folder(tokenizer, patterns=SETTINGS), work)
        for own in (EXPORT_INFO, TRAINING_IMAGES):
            if (folder / own).is_file():
                shutil.copyfile(folder / own, work / own)
        rows = _convert_weights(folder, work).get(_WORDS, [0])[0]
        qformer = config.setdefault("qformer_config", {})
        grown = rows > qformer.get("vocab_size", rows)
        qformer |= {"vocab_size": rows} if rows else {}
        config.get("text_config", {}).pop("max_sequence_length", None)
        (work / "config.json").write_bytes(to_json(config))
        usual = {}
        if config["model_type"] == "instructblip" and not (folder / EXPORT_INFO).exists():
            usual = {"qformer_text": "empty" if grown else published_qformer_text(config)}
            note(f"Importing with qformer_text={(usual | dict(settings))['qformer_text']}.")
        model = validate(ModelConfig, usual | dict(settings) | {"pretrained": name})
        try:
            return export(model, target)
        except UserError as error:
            raise UserError(str(error).replace(name, source)) from None


def _copy_settings(origin: Path, work: Path) -> None:
    for pattern in (*SETTINGS, *(f"{name}/*" for name in READER_FOLDERS)):
        for path in origin.glob(pattern):
            of_weights = path.name in (EXPORT_INFO, RECEIPT) or path.name.endswith(".index.json")
            if path.is_file() and not of_weights:
                (work / path.relative_to(origin)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, work / path.relative_to(origin))


def _convert_weights(folder: Path, work: Path) -> dict[str, torch.Size]:
    """One shard at a time. Returns the tensors' shapes."""
    single = "model.safetensors" if any(folder.glob("*.safetensors")) else "pytorch_model.bin"
    index = Base(folder, "").read(f"{single}.index.json").get("weight_map", {"": single})
    shards = sorted(set(index.values()))
    places = dict[str, str]()
    shapes = dict[str, torch.Size]()
    for shard in shards:
        if Path(shard).name != shard or not (folder / shard).is_file():
            raise UserError(f"{folder} lacks its shard {shard}.")
        check_unaltered(folder / shard, "Copy the model's folder again, whole.")
    for number, shard in enumerate(shards):
        tensors = {n: t for n, t in _read(folder / shard).items() if not _REDUNDANT.fullmatch(n)}
        save_file(
            {n: t.contiguous().clone() for n, t in tensors.items()}, work / f"{number}.safetensors"
        )
        places |= dict.fromkeys(tensors, f"{number}.safetensors")
        shapes |= {name: tensor.shape for name, tensor in tensors.items()}
    (work / "model.safetensors.index.json").write_bytes(
        to_json({"metadata": {}, "weight_map": places})
    )
    return shapes


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than tensors, so it is not loaded.") from None
    except (OSError, RuntimeError, EOFError, SafetensorError) as error:
        raise UserError(f"{path} is damaged: {error!s:.200}") from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise UserError(f"{path} is not a table of named tensors.")
    return tensors
