"""An adapter's files, and a folder that joins them to its base's. It needs no torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError
from mmicl.io.files import cache_root, fingerprint, writing
from mmicl.io.jsonfiles import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUBFOLDER = "peft-adapter"
"""Where a `joined_folder` has the adapter. `weights.load_pretrained` merges what it finds there."""
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_MERGING_TYPES = ("LORA", "LOHA", "LOKR", "IA3")
_NOT_MERGING = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")


def is_adapter(folder: Path) -> bool:
    """A whole model's folder may hold the adapter that was merged into it."""
    return (folder / CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Its `adapter_config.json`. Refuses an adapter that is not a change of its base's weights."""
    settings = read_json(folder / CONFIG)
    if not isinstance(settings, dict):
        raise UserError(f"{folder / CONFIG} must hold a JSON object.")
    if (kind := settings.get("peft_type")) not in _MERGING_TYPES:
        raise UserError(
            f"{name} is a peft adapter of type {kind!s:.40}, which mmicl cannot run exactly. "
            f"It takes {', '.join(_MERGING_TYPES)}."
        )
    for key in filter(settings.get, _NOT_MERGING):
        raise UserError(f"{name} is a peft adapter with {key}, which mmicl cannot run exactly.")
    if not isinstance(base := settings.get("base_model_name_or_path"), str) or not base:
        raise UserError(
            f"The peft adapter {name} names no base model. "
            f"Set base_model_name_or_path in its {CONFIG}."
        )
    if not isinstance(settings.get("revision"), str | None):
        raise UserError(f"{folder / CONFIG}: revision must be text, or null.")
    return settings


def base_name(folder: Path, settings: dict[str, Any]) -> str:
    """A local base was named from the folder where training ran, which is often above this one."""
    written: str = settings["base_model_name_or_path"]
    places = (parent / written for parent in folder.absolute().parents)
    return next((str(place) for place in places if (place / "config.json").is_file()), written)


def joined_folder(adapter: Path, base: Path) -> Path:
    """Links to the base's files, and to the tokenizer, template and processor of the adapter."""
    files = {path.name: path for path in base.iterdir()}
    for group in (TOKENIZER_FILES, _TEMPLATE_FILES):  # The base's would be mixed with these.
        if any((adapter / name).is_file() for name in group):
            files = {name: path for name, path in files.items() if name not in group}
    own = (*TOKENIZER_FILES, *VOCABULARY_FILES, *_TEMPLATE_FILES, *_PROCESSOR_FILES)
    files |= {name: adapter / name for name in own if (adapter / name).is_file()}
    targets = {name: str(path.absolute()) for name, path in (files | {SUBFOLDER: adapter}).items()}
    folder = cache_root() / "adapters" / fingerprint(sorted(targets.items()))
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, target in targets.items():
            with suppress(FileExistsError):
                (folder / name).symlink_to(target)
    return folder
