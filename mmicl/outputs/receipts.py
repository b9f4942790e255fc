"""A receipt: the digest of each file as it was written, by which an edit or damage is noticed."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mmicl.io.errors import UserError
from mmicl.io.files import Folder, NewerFormatError, to_json

RECEIPT = ".mmicl-files.json"
FORMAT = "mmicl-files"
_DEEPEST = 3
"""No file is listed in a receipt that lies more folders above it."""


def file_digest(folder: Folder, name: str) -> str:
    digest = hashlib.sha256()
    with folder.open(name) as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@dataclass
class Receipt:
    folder: Folder
    name: str = RECEIPT
    files: dict[str, str] = field(default_factory=dict)
    """Each file's digest, by its path from the folder."""
    replacing: dict[str, str] = field(default_factory=dict)
    """The digest of the earlier version, while a file is being replaced."""
    damaged: bool = False

    @classmethod
    def read(cls, folder: Folder, name: str = RECEIPT) -> Self:
        """One that is absent or damaged lists nothing."""
        try:
            record = folder.read_record(name, FORMAT)
            return cls(folder, name, dict(record["files"]), dict(record.get("replacing", {})))
        except (FileNotFoundError, NotADirectoryError):
            return cls(folder, name)
        except NewerFormatError:
            raise
        except (UserError, KeyError, TypeError, ValueError):
            return cls(folder, name, damaged=True)

    def save(self) -> None:
        record = {"format": FORMAT, "version": 1, "files": dict(sorted(self.files.items()))}
        if self.replacing:
            record["replacing"] = self.replacing
        self.folder.write(self.name, to_json(record))

    def vouches_for(self, name: str, digest: str) -> bool:
        return digest in (self.files.get(name), self.replacing.get(name))

    def find_damage(self) -> str | None:
        """Say which file is missing or no longer as it was written, if any is."""
        if self.damaged:
            return f"{self.folder}/{self.name} is damaged."
        for name, digest in self.files.items():
            if not self.folder.exists(name):
                return f"{self.folder}/{name} is missing."
            if file_digest(self.folder, name) != digest:
                return f"{self.folder}/{name} was altered or cut short."
        return None


def write_receipt(path: Path, names: Iterable[str]) -> None:
    """List some files of a folder that is written only once."""
    folder = Folder(path)
    Receipt(folder, files={name: file_digest(folder, name) for name in names}).save()


def check_unaltered(path: Path, advice: str = "") -> None:
    """Refuse a file that has changed since its receipt. One that is on no receipt passes."""
    whole = path.parent.resolve() / path.name  # The hub's cache keeps links to its files.
    for parent in whole.parents[:_DEEPEST]:
        if not (parent / RECEIPT).is_file():
            continue
        folder, name = Folder(parent), whole.relative_to(parent).as_posix()
        receipt = Receipt.read(folder)
        if name in receipt.files and not receipt.vouches_for(name, file_digest(folder, name)):
            advice = advice or "Delete it, and run the command that wrote it again."
            raise UserError(f"{path} is damaged, or was altered after it was written. {advice}")
