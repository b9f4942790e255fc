"""Ways in which files get damaged, and a disk that fills."""

import resource
from contextlib import contextmanager


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def cut_padding(path):
    """A tar that lacks its last block still gives all of its members."""
    path.write_bytes(path.read_bytes()[:-512])


def alter(path):
    data = bytearray(path.read_bytes())
    data[min(600, len(data) // 2) if path.suffix == ".tar" else -2] ^= 1
    path.write_bytes(data)


def remove(path):
    path.unlink()


@contextmanager
def file_size_limit(size):
    """Any write past `size` bytes fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
