"""The owner of every output, whether a folder or a file.

One process at a time writes an output. It never replaces other work, nor a file that was edited
since it was written. A run that is refused leaves nothing in the way of the next.

| Output | Is |
|---|---|
| `OutputFolder` | A folder that a rerun of the same work carries on with. |
| `OutputFile` | A single file, among the user's own. |
| `new_folder` | A folder that is written once, and gets its name when it is whole. |
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import filelock

from mmicl.io.errors import UserError, note, shorten
from mmicl.io.files import LOCK, OWNER_FILE, PARTIAL, Folder, to_json, writing
from mmicl.outputs.receipts import RECEIPT, Receipt, file_digest

LOCK_WAIT_SECONDS = 10.0
REPLACED = ".replaced"
"""Holds what lay in a claimed folder under a document's name, and is on no receipt."""
_OWNER_FORMAT = "mmicl-folder"


class OutputFolder(Folder):
    """A folder that belongs to one piece of work.

    Documents, which people read and may edit, are written with `publish`. Stores, such as shards
    and images, have checks of their own, and are written with `write`.
    """

    def check_owner(self, kind: str, identity: Mapping[str, Any] | None = None) -> bool:
        """Whether this work was started here. Raises if the folder holds any other work."""
        with self.reaching():
            is_file = self.fs.isfile(self.path)
        if is_file:
            raise UserError(f"{self} is a file, not a folder. Choose another output folder.")
        names = {name for name in self.names() if not name.endswith(PARTIAL)}
        if not names:
            return False
        owner = self.read_record(OWNER_FILE, _OWNER_FORMAT) if OWNER_FILE in names else {}
        same_kind = owner.get("kind") == kind
        changes = []
        if same_kind and identity is not None:
            changes = list(differences(owner["identity"], json.loads(to_json(identity))))
        if same_kind and not changes:
            return True
        reusable = owner.get("reusable", ()) if same_kind else ()
        if names <= {OWNER_FILE, RECEIPT, *reusable}:  # Nothing here depends on its claim.
            return False
        held = f"a different {kind}: {'; '.join(changes[:5])}" if changes else "other work"
        raise UserError(
            f"{self} {'holds' if changes else 'already holds'} {held}. Nothing was changed. "
            "Choose another output folder, or delete this one."
        )

    def identity(self) -> dict[str, Any]:
        """That of the work that has claimed the folder."""
        return dict(self.read_record(OWNER_FILE, _OWNER_FORMAT)["identity"])

    @contextmanager
    def claim(
        self,
        kind: str,
        identity: Mapping[str, Any],
        *,
        reusable: Sequence[str] = (),
        shared: bool = False,
    ) -> Iterator[None]:
        """Own the folder: it must be empty, or hold this same work, finished or not.

        `reusable` names the entries that other work of this kind can take over, such as answers
        that are saved by their prompts. Processes that have `shared` the work keep no lock.
        """
        self.check_owner(kind, identity)
        with ExitStack() as lock:
            lock.enter_context(_locked(self, LOCK, self))
            if is_new := not self.check_owner(kind, identity):
                owner = {"format": _OWNER_FORMAT, "version": 1, "kind": kind, "identity": identity}
                if reusable and not shared:
                    owner["reusable"] = list(reusable)
                self.write(OWNER_FILE, to_json(owner))
            if shared:
                lock.close()
                yield
                return
            self._remove_leftovers()
            try:
                yield
            except BaseException:
                if is_new:
                    with suppress(OSError):
                        self._withdraw(reusable)
                raise
            self._forget_missing()

    @contextmanager
    def publishing(self, name: str) -> Iterator[IO[bytes]]:
        """A stream for a document. It replaces the earlier one only if nobody has edited that."""
        with self.draft(name) as draft:
            with self.fs.open(self.locate(draft), "wb") as stream:
                yield stream
            with _locked(self, f"{RECEIPT}{LOCK}", self):
                _replace(Receipt.read(self), draft, name, claimed=True)

    def publish(self, name: str, data: bytes) -> None:
        with self.publishing(name) as stream:
            stream.write(data)

    def _walk(self) -> Iterator[tuple[str, list[str], list[str]]]:
        return os.walk(self.path) if self.is_local else iter([(self.path, [], self.names())])

    def _remove_leftovers(self) -> None:
        """What a killed process left. A folder with an owner of its own is left to that owner."""
        for root, folders, files in self._walk():
            if root != self.path and OWNER_FILE in files:
                folders.clear()
                continue
            for name in [*folders, *files]:
                if name.startswith(".") and name.endswith(PARTIAL) and not name.endswith(LOCK):
                    self.fs.rm(f"{root}/{name}", recursive=True)

    def _withdraw(self, reusable: Sequence[str]) -> None:
        """Undo a new claim whose run failed before it had made more than documents."""
        receipt, has_reusable = Receipt.read(self), False
        for root, _, files in self._walk():
            for file in files:
                name = f"{root}/{file}".removeprefix(f"{self.path}/")
                if name.partition("/")[0] in reusable:
                    has_reusable = True
                elif name not in (OWNER_FILE, RECEIPT, LOCK, *receipt.files):
                    return
        if receipt.find_damage():
            return
        for name in set(self.names()) - {LOCK, *([OWNER_FILE, *reusable] if has_reusable else [])}:
            self.fs.rm(self.locate(name), recursive=True)

    def _forget_missing(self) -> None:
        """A document that was deleted, and that a whole run did not write again, is not damage."""
        receipt = Receipt.read(self)
        present = {name: digest for name, digest in receipt.files.items() if self.exists(name)}
        if present != receipt.files:
            receipt.files = present
            receipt.save()


class OutputFile:
    """A file among the user's own. Its receipt is a hidden file beside it."""

    def __init__(self, path: Path) -> None:
        self.path, self._folder = path, Folder(path.absolute().parent)

    def _receipt(self) -> Receipt:
        return Receipt.read(self._folder, f".{self.path.name}{RECEIPT}")

    def is_ours(self) -> bool:
        """Whether it is there, and as it was written."""
        name = self.path.name
        return self.path.is_file() and self._receipt().vouches_for(
            name, file_digest(self._folder, name)
        )

    def adopt(self) -> None:
        """Give a receipt to a file that is known, by other means, to be as it was written."""
        receipt = self._receipt()
        receipt.files[self.path.name] = file_digest(self._folder, self.path.name)
        receipt.save()

    def check(self) -> None:
        """Refuse, before the long work, a place that holds something else or an edit."""
        if self.path.is_dir():
            raise UserError(f"{self.path} is a folder. Name a file.")
        if self.path.exists() and self.path.stat().st_size and not self.is_ours():
            raise _not_ours(self.path)

    def claim(self) -> AbstractContextManager[None]:
        """Be the one process that writes it."""
        return _locked(self._folder, f".{self.path.name}{LOCK}", self.path)

    @contextmanager
    def publishing(self) -> Iterator[IO[bytes]]:
        """A stream that becomes the file, unless that holds something else by now."""
        if self.path.is_dir():
            self.check()
        with self._folder.draft(self.path.name) as draft:
            with self._folder.fs.open(self._folder.locate(draft), "wb") as stream:
                yield stream
            _replace(self._receipt(), draft, self.path.name, claimed=False)

    def publish(self, data: bytes) -> None:
        with self.publishing() as stream:
            stream.write(data)

    def withdraw(self) -> None:
        """Remove it, if it is as it was written."""
        if self.is_ours():
            self.path.unlink()
            self.path.with_name(self._receipt().name).unlink()


def publish_file(path: Path, data: bytes) -> None:
    """Write a single file that takes no long work."""
    with (output := OutputFile(path)).claim():
        output.publish(data)


def _not_ours(path: object) -> UserError:
    return UserError(
        f"{path} exists, and is not as mmicl left it. Nothing was changed. "
        "Choose another file, or move this one away."
    )


def _replace(receipt: Receipt, draft: str, name: str, *, claimed: bool) -> None:
    """Give a draft its name. The receipt comes first, so an interruption leaves a known file."""
    folder = receipt.folder
    new = file_digest(folder, draft)
    old = file_digest(folder, name) if folder.exists(name) else None
    if old and old != new and not receipt.vouches_for(name, old):
        _make_way(receipt, draft, name, claimed=claimed)
    receipt.files[name] = new
    if old != new:
        if old:
            receipt.replacing[name] = old
        receipt.save()
        if folder.is_local:
            with Path(folder.locate(draft)).open("rb") as stream:
                os.fsync(stream.fileno())
        folder.fs.mv(folder.locate(draft), folder.locate(name))
    receipt.replacing.pop(name, None)
    receipt.save()


def _make_way(receipt: Receipt, draft: str, name: str, *, claimed: bool) -> None:
    """Refuse to replace a file that the receipt does not vouch for, unless nothing is lost."""
    folder = receipt.folder
    if not folder.fs.size(folder.locate(name)):
        return
    if not claimed:
        raise _not_ours(f"{folder}/{name}")
    if _is_start_of(folder, name, draft):  # It was cut short.
        return
    if name in receipt.files:
        raise UserError(
            f"{folder}/{name} was edited or altered after mmicl wrote it, so it is left as it is. "
            "Move it away or delete it, and run the same command again."
        )
    kept = f"{REPLACED}/{file_digest(folder, name)[:8]}-{name.replace('/', '-')}"
    folder.write(kept, folder.read(name))
    note(f"The earlier {folder}/{name} is kept as {kept}.")


def _is_start_of(folder: Folder, name: str, whole: str) -> bool:
    with folder.open(name) as start, folder.open(whole) as stream:
        while block := start.read(1 << 20):
            if block != stream.read(len(block)):
                return False
    return True


def check_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Nothing was changed. Choose another folder.")


@contextmanager
def new_folder(out: Path, *, replace: bool = False) -> Iterator[Path]:
    """A local folder that is named `out` once it is whole, and removed if the block fails.

    What a killed process left for the same `out` is removed first. `replace` is for a folder
    inside one that is claimed.
    """
    parent, name = out.resolve().parent, out.resolve().name
    work = parent / f".{name}.work{PARTIAL}"
    folder = work / "folder"  # The block may keep work of its own beside this.
    left = re.compile(re.escape(f".{name}") + r"\.(work|\w{8})" + re.escape(PARTIAL))
    with _locked(Folder(parent), f".{name}{LOCK}", out):
        if not replace:
            check_new_folder(out)
        for path in parent.iterdir():
            if left.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        try:
            with writing(out):
                folder.mkdir(parents=True)
                yield folder
                for path in folder.rglob("*.safetensors"):  # They are private, whatever the umask.
                    with suppress(OSError):  # Some shared storage has no modes.
                        path.chmod(path.parent.stat().st_mode & 0o666)
                if replace:
                    shutil.rmtree(out, ignore_errors=True)
                check_new_folder(out)
                folder.rename(parent / name)
        except OSError as error:
            if str(folder) not in str(error):
                raise
            raise type(error)(str(error).replace(str(folder), str(out))) from None
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _locked(folder: Folder, name: str, target: object) -> AbstractContextManager[None]:
    """Be the one process that writes `target`. Remote storage has no locks."""
    return _holding(Path(folder.locate(name)), target) if folder.is_local else nullcontext()


@contextmanager
def _holding(lock: Path, target: object) -> Iterator[None]:
    """The lock's file is gone afterwards, and so are the folders made for it, if they are empty."""
    made = list(takewhile(lambda folder: not folder.exists(), lock.parents))
    held = filelock.FileLock(lock, timeout=LOCK_WAIT_SECONDS)
    with writing(target):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is writing to {target}.") from None
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
        held.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Name each value that differs. Identities leave out defaults, so new settings change none."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in dict.fromkeys([*old, *new]):
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        before, after = ("the default" if v is None else shorten(v) for v in (old, new))
        yield f"{key} was {before}, is now {after}"
