"""Finding a base model's files, on the Hugging Face hub or on disk, and pinning their version."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mmicl.errors import UserError
from mmicl.models.config import ModelConfig

# No `.bin` and no `.py`: loading a base model never unpickles or runs code.
_PATTERNS = ["*.json", "*.safetensors", "*.model", "merges.txt", "vocab.txt"]


@dataclass(frozen=True)
class Base:
    folder: Path
    revision: str
    """A hub commit, or a digest of a local folder's files."""


def fetch_bases(config: ModelConfig, revisions: Mapping[str, str] | None = None) -> dict[str, Base]:
    """Download what a model starts from. With `revisions`, insist on those versions."""
    return {name: fetch_base(name, (revisions or {}).get(name)) for name in config.sources()}


def fetch_base(name: str, revision: str | None = None) -> Base:
    if Path(name).is_dir():
        base = Base(Path(name), _digest(Path(name)))
    else:
        folder = _download(name, revision)
        base = Base(folder, folder.name)
    if not _is_whole(base.folder):
        raise UserError(f"The model {name} has no config.json or no safetensors weights.")
    if revision not in (None, base.revision):
        raise UserError(f"The base model {name} has changed since this checkpoint was trained.")
    return base


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def snapshot(*, offline: bool) -> Path:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=_PATTERNS, local_files_only=offline
            )
        )

    # A copy that is already here is used as it is, so a job never changes base when it resumes.
    try:
        with disable_progress_bars():
            folder = snapshot(offline=True)
        if _is_whole(folder) and _has_every_part(folder):
            return folder
    except (OSError, ValueError):
        pass
    try:
        return snapshot(offline=False)
    except Exception as error:  # The hub's client raises the errors of several HTTP libraries.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"The model {name} is not a folder here and cannot be downloaded: {cause} "
            "Check the name and the network, or give a local folder."
        ) from None


def _has_every_part(folder: Path) -> bool:
    parts = sorted(folder.glob("*-of-*.safetensors"))
    return not parts or len(parts) == int(parts[0].stem.rsplit("-", 1)[1])


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _PATTERNS for path in folder.glob(pattern)):
        with path.open("rb") as stream:
            digest.update(path.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
