"""Uploading an export to the Hugging Face hub, with the user's own login."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from mmicl.io.errors import UserError, first_line
from mmicl.io.files import Folder
from mmicl.models.checkpoint import EXPORT_INFO, INFO, WAY_INFO
from mmicl.outputs.receipts import Receipt

_MODEL_FILES = (
    "*.safetensors",
    "*.safetensors.index.json",
    "mmicl*.json",
    "adapter_config.json",
    WAY_INFO,
)
"""Left from another model, any of these could be loaded in place of the new one."""


def check_repository(repository: str, *, public: bool) -> None:
    """Refuse before the export is made, where that can be told. `push` decides for certain."""
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise UserError(f"--push needs USER/NAME: {first_line(error)}") from None
    if "/" not in repository:  # Only creating it tells whose it is.
        return
    try:
        existing = HfApi().model_info(repository)
    except Exception:  # It is new, or the hub is out of reach for now.
        return
    _check_visibility(existing, public=public)


def check_export(folder: Path) -> None:
    """Refuse a folder that is no export, or whose weights have changed since it was made."""
    if not any((folder / name).is_file() for name in (INFO, EXPORT_INFO, WAY_INFO)) or not (
        (folder / "README.md").is_file()
    ):
        raise UserError(f"{folder} is no export. Give --out a new folder.")
    if damage := Receipt.read(Folder(folder)).find_damage():
        raise UserError(f"{damage} Export the run again.")


def push(folder: Path, repository: str, *, public: bool = False) -> str:
    """Upload an export, and return its address. Only `public` lets it be seen by all."""
    api = HfApi()
    with _advising(folder, repository, public=public):
        try:
            address = api.create_repo(repository, private=not public)
        except HfHubHTTPError as error:
            # A token that may write to a repository may lack the right to create one.
            if error.response.status_code not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
                raise
            address = api.create_repo(repository, private=not public, exist_ok=True)
            existing = api.model_info(address.repo_id)
            _check_visibility(existing, public=public)
            _check_no_other_model(existing, folder)
        api.upload_folder(
            repo_id=address.repo_id, folder_path=folder, commit_message="Add the model"
        )
    return str(address)


def _check_visibility(existing: ModelInfo, *, public: bool) -> None:
    if not public and not existing.private:
        raise UserError(
            f"The repository {existing.id} exists and is public, so nothing was pushed. "
            "Give --public to publish the model there, or name another repository."
        )
    if public and existing.private:
        raise UserError(
            f"The repository {existing.id} exists and is private, so nothing was pushed. "
            "Leave out --public, or first make it public on the hub."
        )


def _check_no_other_model(existing: ModelInfo, folder: Path) -> None:
    for name in sorted(file.rfilename for file in existing.siblings or ()):
        is_model_file = "/" not in name and any(fnmatch(name, kind) for kind in _MODEL_FILES)
        if is_model_file and not (folder / name).exists():
            raise UserError(
                f"The repository {existing.id} holds {name} of another model, which would be "
                f"mixed with {folder}. Nothing was pushed. Name another repository."
            )


@contextmanager
def _advising(folder: Path, repository: str, *, public: bool) -> Iterator[None]:
    """Say how to push it without exporting it again."""
    command, flag = f"mmicl export {folder} --out {folder} --push", " --public" if public else ""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} {folder} is whole: `{command} USER/NAME` pushes it.") from None
    except Exception as error:  # The hub's client raises the errors of several HTTP libraries.
        raise UserError(
            f"{folder} is whole, but could not be pushed: {first_line(error)} Log in with "
            f"`hf auth login`, and then run `{command} {repository}{flag}`."
        ) from None
