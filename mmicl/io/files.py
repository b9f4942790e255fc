"""Safe writing, fingerprints, and output folders that belong to one piece of work."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import fsspec
from fsspec.implementations.local import LocalFileSystem

from mmicl.errors import UserError, note, shorten

OWNER_FILE = ".mmicl.json"
PARTIAL = ".partial"
LOCK = f".lock{PARTIAL}"
LOCK_WAIT_SECONDS = 10.0
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")
_unusable_caches: set[Path] = set()


class NewerFormatError(UserError):
    """A file from a later release. It is not damaged, so no rerun may write over it."""


def fingerprint(value: Any) -> str:
    """A stable digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on every part and on nothing else."""
    digest = hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def cache_root() -> Path:
    """Where work that can be recomputed is kept: `MMICL_CACHE`, or the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmicl"
    return Path(os.environ.get("MMICL_CACHE") or default)


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Name `target` in any failure of the system inside the block, such as a full disk.

    The error keeps its class. safetensors and tokenizers give theirs as text, and are covered.
    """
    try:
        yield
    except Exception as error:
        quoted = not isinstance(error, UserError) and _RUST_ERRNO.search(str(error))
        number = int(quoted[1]) if quoted else isinstance(error, OSError) and error.errno
        if not number:  # No failure of the system, or one that an inner block has named.
            raise
        cause, other = os.strerror(number), str(getattr(error, "filename", None) or "")
        if other and other != str(target) and PARTIAL not in other:
            cause += f" ({other})"
        raise type(OSError(number, ""))(f"{target} cannot be written: {cause}.") from None


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write a local file whole or not at all. Caches turn `durable` off to skip the disk flush."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                stream.write(data)
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def append_bytes(path: Path, data: bytes) -> None:
    """Add to the end of a local log: all of `data`, or none of it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as stream:
                stream.write(data)
        except OSError:
            with suppress(OSError):
                os.truncate(path, size) if size else path.unlink()
            raise


def write_cache(path: Path, data: bytes) -> None:
    """Write an optional cache entry. If that fails, say so once and go on."""
    try:
        write_bytes(path, data, durable=False)
    except OSError as error:
        note_unusable_cache(error)


def read_cache(path: Path) -> bytes | None:
    """The bytes of a cache entry, or nothing if it is absent or cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return None


def note_unusable_cache(cause: object) -> None:
    """Say, once in a process, that work goes on without the cache. `cause` names the path."""
    if (root := cache_root()) not in _unusable_caches:
        _unusable_caches.add(root)
        note(f"Going on without the cache: {cause} MMICL_CACHE moves it from {root}.")


def to_json(value: Any) -> bytes:
    """The bytes of a JSON file meant for people too."""
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def to_json_lines(records: Iterable[Any]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def check_format(record: Any, kind: str, newest: int, where: object) -> dict[str, Any]:
    """Return a stored record if it is of this kind, in a version that this release reads."""
    if not isinstance(record, dict) or record.get("format") != kind:
        raise UserError(f"{where} is not in the format {kind}.")
    version = record.get("version")
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise NewerFormatError(
            f"{where} has format version {version}; this release reads up to {newest}. "
            "Upgrade mmicl."
        )
    return record


@contextmanager
def _locked(lock: Path, target: object) -> Iterator[None]:
    """Be the one process that writes `target`. The lock's file is gone afterwards."""
    held = filelock.FileLock(lock, timeout=LOCK_WAIT_SECONDS)
    with writing(target):
        try:
            held.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is writing to {target}.") from None
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
        held.release()


@contextmanager
def partial_folder(out: Path) -> Iterator[Path]:
    """A local folder that is named `out` once it is whole, and removed if the block fails.

    What a killed process left for the same `out` is removed first.
    """
    parent, name = out.absolute().parent, out.absolute().name
    work = parent / f".{name}.work{PARTIAL}"
    folder = work / "folder"  # The block may keep work of its own beside this.
    # The first release put eight random characters in the name.
    left = re.compile(re.escape(f".{name}") + r"\.(work|\w{8})" + re.escape(PARTIAL))
    with _locked(parent / f".{name}{LOCK}", out):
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
                folder.rename(out)
        except OSError as error:
            if str(folder) not in str(error):
                raise
            raise type(error)(str(error).replace(str(folder), str(out))) from None
        finally:
            shutil.rmtree(work, ignore_errors=True)


class Folder:
    """A folder on the local disk or at any fsspec URL."""

    def __init__(self, url: str | Path) -> None:
        try:
            self.fs, self.path = fsspec.core.url_to_fs(str(url))
        except (ImportError, ValueError) as error:
            advice = ". It comes with mmicl's extra [s3]." * ("s3fs" in str(error))
            raise UserError(f"Cannot open {url}: {error}{advice}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.url: str = self.path if self.is_local else str(url).rstrip("/")

    def __str__(self) -> str:
        return self.url

    def __reduce__(self) -> tuple[type["Folder"], tuple[str]]:
        return Folder, (self.url,)

    def locate(self, name: str) -> str:
        return f"{self.path}/{name}"

    def exists(self, name: str) -> bool:
        return bool(self.fs.exists(self.locate(name)))

    def names(self) -> list[str]:
        if not self.fs.exists(self.path):
            return []
        return sorted(p.rstrip("/").rsplit("/", 1)[-1] for p in self.fs.ls(self.path, detail=False))

    def open(self, name: str) -> IO[bytes]:
        stream: IO[bytes] = self.fs.open(self.locate(name), "rb")
        return stream

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        end = None if size is None else offset + size
        return bytes(self.fs.cat_file(self.locate(name), start=offset, end=end))

    def read_record(self, name: str, kind: str, newest: int = 1) -> dict[str, Any]:
        """Read one of our versioned JSON files."""
        try:
            record = json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self}/{name} is damaged: {error}") from None
        return check_format(record, kind, newest, f"{self}/{name}")

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A stream whose file gets its name only once it is whole."""
        partial = self.locate(f".{uuid.uuid4().hex}{PARTIAL}")
        with writing(f"{self}/{name}"):
            self.fs.makedirs(self.locate(name).rsplit("/", 1)[0], exist_ok=True)
            try:
                with self.fs.open(partial, "wb") as stream:
                    yield stream
                self.fs.mv(partial, self.locate(name))
            except BaseException:
                with suppress(OSError):
                    self.fs.rm_file(partial)
                raise

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as stream:
            stream.write(data)

    def check_owner(self, kind: str, identity: Mapping[str, Any] | None = None) -> bool:
        """Whether this work was started here. Raises if the folder holds any other work."""
        if self.fs.isfile(self.path):
            raise UserError(f"{self} is a file, not a folder. Choose another output folder.")
        names = [name for name in self.names() if not name.endswith(PARTIAL)]
        if not names:
            return False
        advice = "Nothing was changed. Choose another output folder, or delete this one."
        owner = self.read_record(OWNER_FILE, "mmicl-folder") if OWNER_FILE in names else {}
        if owner.get("kind") != kind:
            raise UserError(f"{self} already holds other work. {advice}")
        if identity is not None:
            changes = list(differences(owner["identity"], json.loads(to_json(identity))))
            if changes:
                listed = "; ".join(changes[:5])
                raise UserError(f"{self} holds a different {kind}: {listed}. {advice}")
        return True

    def identity(self) -> dict[str, Any]:
        """That of the work that has claimed the folder."""
        return dict(self.read_record(OWNER_FILE, "mmicl-folder")["identity"])

    @contextmanager
    def claim(
        self, kind: str, identity: Mapping[str, Any], *, shared: bool = False
    ) -> Iterator[None]:
        """Own the folder: it must be empty, or hold this same work, finished or not.

        What a killed process left is removed, unless other processes `shared` the work.
        """
        self.check_owner(kind, identity)
        with writing(self):
            self.fs.makedirs(self.path, exist_ok=True)
        with _locked(Path(self.path, LOCK), self) if self.is_local else nullcontext():
            if not self.check_owner(kind, identity):
                owner = {"format": "mmicl-folder", "version": 1, "kind": kind, "identity": identity}
                self.write(OWNER_FILE, to_json(owner))
            if not shared:
                self._remove_leftovers()
            yield

    def _remove_leftovers(self) -> None:
        """A folder further down that has an owner of its own is left to that owner."""
        tree = os.walk(self.path) if self.is_local else [(self.path, [], self.names())]
        for root, folders, files in tree:
            if root != self.path and OWNER_FILE in files:
                folders.clear()
                continue
            for name in [*folders, *files]:
                if name.startswith(".") and name.endswith(PARTIAL) and name != LOCK:
                    self.fs.rm(f"{root}/{name}", recursive=True)


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Name each value that differs. Identities leave out defaults, so new settings change none."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in dict.fromkeys([*old, *new]):
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        before, after = ("the default" if v is None else shorten(v) for v in (old, new))
        yield f"{key} was {before}, is now {after}"
