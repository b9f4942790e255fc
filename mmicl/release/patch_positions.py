"""Making up for a fault of transformers 4.57 in SmolVLM's vision tower.

In fp32 it scales each patch's coordinates by 0.999999 before it rounds them down, so patches 0, 1,
2, 3 take the positions 0, 0, 1, 2. No table of the usual size undoes that, but one twice as fine
does. Other engines need the usual one, so only version 4 is led to the finer, by transformers' own
`configuration_files` and `transformers_weights`.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmicl.io.files import to_json, write_bytes

TYPES = ("idefics3", "smolvlm")
INDEX = "model.safetensors.index.json"
_TABLE = "model.vision_model.embeddings.position_embedding.weight"
_OWN_SHARD = "model-positions.safetensors"
_OLDER = "transformers-4"


def add_finer_table(folder: Path) -> None:
    """To a full export of one of `TYPES`."""
    config = json.loads((folder / "config.json").read_bytes())
    images = json.loads((folder / "processor_config.json").read_bytes())["image_processor"]
    vision = config["vision_config"]
    side = vision["image_size"] // vision["patch_size"]
    patches = images["max_image_size"]["longest_edge"] // vision["patch_size"]

    index = _set_table_apart(folder)
    (folder / _OLDER).mkdir()
    finer = _finer(load_file(folder / _OWN_SHARD)[_TABLE], side, patches)
    save_file({_TABLE: finer}, folder / _OLDER / _OWN_SHARD, {"format": "pt"})
    index["weight_map"][_TABLE] = f"{_OLDER}/{_OWN_SHARD}"
    write_bytes(folder / _OLDER / INDEX, to_json(index))

    older = config | {
        "vision_config": vision | {"image_size": 2 * side * vision["patch_size"]},
        "transformers_weights": f"{_OLDER}/{INDEX}",
    }
    by_version = {"config.4.0.0.json": older, "config.5.0.0.json": config}
    for name, settings in by_version.items():
        write_bytes(folder / name, to_json(settings))
    write_bytes(folder / "config.json", to_json(config | {"configuration_files": [*by_version]}))


def _set_table_apart(folder: Path) -> dict[str, dict[str, str]]:
    """Move the table to a shard of its own. Returns the new index."""
    if (whole := folder / "model.safetensors").is_file():
        shard = whole.rename(folder / "model-00001-of-00001.safetensors")
        with safe_open(shard, "pt") as stored:
            index = {"metadata": {}, "weight_map": dict.fromkeys(stored.keys(), shard.name)}
    else:
        index = json.loads((folder / INDEX).read_bytes())
        shard = folder / index["weight_map"][_TABLE]
    tensors = load_file(shard)
    shard.unlink()  # The tensors are mapped from it.
    save_file({_TABLE: tensors.pop(_TABLE)}, folder / _OWN_SHARD, {"format": "pt"})
    save_file(tensors, shard, {"format": "pt"})
    index["weight_map"][_TABLE] = _OWN_SHARD
    write_bytes(folder / INDEX, to_json(index))
    return index


def _finer(table: Tensor, side: int, patches: int) -> Tensor:
    """From [side², width] to [(2 × side)², width], for tiles that are `patches` across."""
    coordinates = torch.arange(patches, dtype=torch.float32) * (1 / torch.tensor(patches))
    position_of_patch = torch.bucketize(
        coordinates, torch.arange(1 / side, 1, 1 / side), right=True
    )
    nearest_patch = (torch.arange(2 * side) * patches + side) // (2 * side)
    rows = position_of_patch[nearest_patch.clamp(max=patches - 1)]
    return table.view(side, side, -1)[rows][:, rows].flatten(0, 1).contiguous()
