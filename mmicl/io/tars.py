"""Reading a tar of webdataset samples, whose members are named `key.field`. Nothing is decoded."""

import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import IO

from mmicl.io.errors import UserError


@contextmanager
def open_tar(
    stream: IO[bytes], where: object, *, may_be_compressed: bool = False
) -> Iterator[tarfile.TarFile]:
    """A tar to read once, to its end. One that is damaged or cut short is refused."""
    try:
        with tarfile.open(None, "r|*" if may_be_compressed else "r|", stream) as tar:
            yield tar
            # tarfile takes a cut or garbled header for the end. The true end is two empty blocks.
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or garbled")
    except tarfile.TarError as error:
        problem = "damaged" if may_be_compressed else "damaged, or is no plain tar"
        raise UserError(f"{where} is {problem}: {error}.") from None


def field_of(member: tarfile.TarInfo) -> str:
    """It is empty for a member that is no file named `key.field`."""
    stem, _, field = member.name.rpartition("/")[2].partition(".")
    return field if stem and member.isfile() else ""


def by_key(members: Iterable[tarfile.TarInfo]) -> Iterator[tuple[str, Iterator[tarfile.TarInfo]]]:
    """Neighbouring fields that share a key, grouped as webdataset groups them."""
    fields = filter(field_of, members)
    return groupby(fields, lambda member: member.name.removesuffix(f".{field_of(member)}"))


def content_of(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    """It is empty for a member that is no file."""
    content = tar.extractfile(member) if member.isfile() else None
    return content.read() if content else b""
