"""Finding a base model's files, on the Hugging Face hub or on disk, and pinning their version."""

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.io.errors import UserError, first_line
from mmicl.io.files import cache_root, fingerprint, read_cache, write_cache
from mmicl.io.jsonfiles import read_json
from mmicl.models.adapters import files as adapters
from mmicl.models.config import ModelConfig
from mmicl.outputs.receipts import check_unaltered

# No `.bin` and no `.py`: loading a base model never unpickles or runs code.
SETTINGS = ["*.json", "*.jinja", "*.model", "merges.txt", "*vocab.txt"]
_PATTERNS = [*SETTINGS, "mmicl-training-images.npy", "*.safetensors"]
_OWN_RECORD = "mmicl.json"
_IF_ALTERED = (
    "Copy the model's folder again, whole. If the change is your own, delete its "
    ".mmicl-files.json and mmicl-export.json."
)


@dataclass(frozen=True)
class Base:
    folder: Path
    revision: str
    """A hub commit, or a digest of a local folder's files. An adapter's is `OWN+BASE'S`."""

    @property
    def is_adapted(self) -> bool:
        """Whether it is a stock peft adapter over another model."""
        return (self.folder / adapters.SUBFOLDER).is_dir()

    def read(self, name: str = "config.json") -> dict[str, Any]:
        """One of its JSON files, or nothing if it has none of that name."""
        record = read_json(self.folder / name) if (self.folder / name).is_file() else {}
        if not isinstance(record, dict):
            raise UserError(f"{self.folder / name} must hold a JSON object.")
        return record


def fetch_bases(config: ModelConfig, revisions: Mapping[str, str] | None = None) -> dict[str, Base]:
    """Download what a model starts from. `revisions` pins each in turn, even if it has moved."""
    pinned = iter((revisions or {}).values())
    return {name: fetch_base(name, next(pinned, None)) for name in config.sources()}


def fetch_base(name: str, revision: str | None = None) -> Base:
    folder = fetch_folder(name, revision and revision.partition("+")[0])
    if adapters.is_adapter(folder):
        base = _with_its_base(name, folder, revision and revision.partition("+")[2])
    else:
        base = _whole_model(name, folder)
    if revision not in (None, base.revision):
        raise UserError(f"The base model {name} has changed since this checkpoint was trained.")
    return base


def fetch_settings(name: str) -> Base:
    """A model's configs and tokenizer, without its weights."""
    folder = fetch_folder(name, patterns=SETTINGS)
    if base := adapter_base(name):
        folder = adapters.joined_folder(folder, fetch_folder(base, patterns=SETTINGS))
    return Base(folder, "")


def adapter_base(name: str) -> str | None:
    """The name of the model that a stock peft adapter changes, or nothing for any other model."""
    folder = fetch_folder(name, patterns=SETTINGS)
    if not adapters.is_adapter(folder) or (folder / _OWN_RECORD).is_file():
        return None
    return adapters.base_name(folder, adapters.read_settings(folder, name))


def _with_its_base(name: str, folder: Path, pinned: str | None) -> Base:
    if (folder / _OWN_RECORD).is_file():
        raise UserError(f"{name} is mmicl's own adapter. Give it as --model, or as init= to train.")
    settings = adapters.read_settings(folder, name)
    if not (folder / adapters.WEIGHTS).is_file():
        raise UserError(
            f"The peft adapter {name} has no {adapters.WEIGHTS}, and .bin files are not loaded. "
            "Save it again with peft."
        )
    base_name = adapters.base_name(folder, settings)
    try:
        base = _whole_model(base_name, fetch_folder(base_name, pinned or settings.get("revision")))
    except UserError as error:
        raise UserError(
            f"{name} is a peft adapter, whose {adapters.CONFIG} names its base as "
            f"base_model_name_or_path. {error}"
        ) from None
    revision = f"{_revision(name, folder)}+{base.revision}"
    return Base(adapters.joined_folder(folder, base.folder), revision)


def _whole_model(name: str, folder: Path) -> Base:
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        advice = " Convert its .bin files with mmicl import." if any(folder.glob("*.bin")) else ""
        raise UserError(f"The model {name} has no config.json or no safetensors weights.{advice}")
    base = Base(folder, _revision(name, folder))
    for shard in sorted(
        {*base.read("model.safetensors.index.json").get("weight_map", {}).values()}
    ):
        if not (folder / shard).is_file():
            raise UserError(f"The model {name} lacks its shard {shard}.")
    return base


def _revision(name: str, folder: Path) -> str:
    return _digest(folder) if Path(name).is_dir() else folder.name


def fetch_folder(name: str, revision: str | None = None, patterns: list[str] = _PATTERNS) -> Path:
    """A local folder as it is, or these files of a hub repository."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def snapshot(commit: str | None, *, offline: bool = False) -> Path:
        return Path(
            snapshot_download(
                name, revision=commit, allow_patterns=patterns, local_files_only=offline
            )
        )

    # A copy that is already here keeps its commit, so a job never changes base when it resumes.
    # The hub's client fetches only the files that it lacks, and uses it as it is when offline.
    try:
        here = snapshot(revision, offline=True)
    except (OSError, ValueError):
        here = None
    try:
        with disable_progress_bars() if here and _has_weights(here, patterns) else nullcontext():
            return snapshot(here.name if here else revision)
    except Exception as error:  # The hub's client raises the errors of several HTTP libraries.
        if here and _has_weights(here, patterns):  # Such as in a cache that is read-only.
            return here
        cause = first_line(error)
        raise UserError(
            f"The model {name} is not a folder here and cannot be downloaded: {cause} "
            "Check the name and the network, or give a local folder."
        ) from None


def _has_weights(folder: Path, patterns: list[str]) -> bool:
    """Whether it has some of the weights, if any are wanted. Then no long download is likely."""
    return patterns != _PATTERNS or any(folder.glob(_PATTERNS[-1]))


def _digest(folder: Path) -> str:
    """Reading a large model takes minutes, so the result is kept until a file changes."""
    paths = sorted(path for pattern in _PATTERNS for path in folder.glob(pattern))
    states = [(str(p.resolve()), p.stat().st_size, p.stat().st_ctime_ns) for p in paths]
    saved = cache_root() / "digests" / fingerprint(states)
    if known := read_cache(saved):
        return known.decode()
    digest = hashlib.sha256()
    for path in paths:
        if path.suffix == ".safetensors":
            check_unaltered(path, _IF_ALTERED)
        with path.open("rb") as stream:
            digest.update(path.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    write_cache(saved, digest.hexdigest().encode())
    return digest.hexdigest()
