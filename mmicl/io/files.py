"""Writing files whole or not at all, fingerprints, and folders on any storage."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mmicl.io.errors import UserError, first_line, note

OWNER_FILE = ".mmicl.json"
PARTIAL = ".partial"
LOCK = f".lock{PARTIAL}"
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
        cause = os.strerror(number)
        other = str(getattr(error, "filename", None) or "")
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


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name. Either name can go, and the other stays."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # Another disk, or one without links.
        shutil.copyfile(source, target)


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


class Folder:
    """A folder on the local disk or at any fsspec URL."""

    def __init__(self, url: str | Path) -> None:
        try:
            self.fs, self.path = fsspec.core.url_to_fs(str(url))
        except (ImportError, ValueError) as error:
            advice = ". It comes with mmicl's extra [s3]." if "s3fs" in str(error) else ""
            raise UserError(f"Cannot open {url}: {error}{advice}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.url: str = self.path if self.is_local else str(url).rstrip("/")

    def __str__(self) -> str:
        return self.url

    def __reduce__(self) -> tuple[type["Folder"], tuple[str]]:
        return type(self), (self.url,)

    def locate(self, name: str) -> str:
        return f"{self.path}/{name}"

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Name a remote folder whose storage fails. Its clients have errors of their own."""
        try:
            yield
        except Exception as error:
            if self.is_local or isinstance(error, FileNotFoundError | UserError):
                raise
            cause = first_line(error).rstrip(".")
            raise UserError(
                f"{self} cannot be reached: {cause}. Check its address and credentials."
            ) from None

    def exists(self, name: str) -> bool:
        with self.reaching():
            return bool(self.fs.exists(self.locate(name)))

    def names(self) -> list[str]:
        with self.reaching():
            paths = self.fs.ls(self.path, detail=False) if self.fs.exists(self.path) else []
        return sorted(path.rstrip("/").rsplit("/", 1)[-1] for path in paths)

    def open(self, name: str) -> IO[bytes]:
        with self.reaching():
            stream: IO[bytes] = self.fs.open(self.locate(name), "rb")
        return stream

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        end = None if size is None else offset + size
        with self.reaching():
            return bytes(self.fs.cat_file(self.locate(name), start=offset, end=end))

    def read_record(self, name: str, kind: str, newest: int = 1) -> dict[str, Any]:
        """Read one of our versioned JSON files."""
        try:
            record = json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self}/{name} is damaged: {error}") from None
        return check_format(record, kind, newest, f"{self}/{name}")

    @contextmanager
    def draft(self, name: str) -> Iterator[str]:
        """A temporary name for the file `name`. What is still under it afterwards is removed."""
        draft = f".{uuid.uuid4().hex}{PARTIAL}"
        with writing(f"{self}/{name}"):
            self.fs.makedirs(self.locate(name).rsplit("/", 1)[0], exist_ok=True)
            try:
                yield draft
            finally:
                with suppress(OSError):
                    self.fs.rm_file(self.locate(draft))

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A stream whose file gets its name only once it is whole."""
        with self.draft(name) as draft:
            with self.fs.open(self.locate(draft), "wb") as stream:
                yield stream
            self.fs.mv(self.locate(draft), self.locate(name))

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as stream:
            stream.write(data)
