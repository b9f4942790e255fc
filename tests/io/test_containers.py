"""Tars that end too early, and JSON that is nested too deep."""

import gzip
import io
import json
import tarfile

import pytest

from mmicl.io.errors import UserError
from mmicl.io.jsonfiles import json_items, read_json
from mmicl.io.opener import Opener
from mmicl.io.tars import by_key, field_of, open_tar


def tar_of(*names):
    with tarfile.open(None, "w", stream := io.BytesIO(), format=tarfile.USTAR_FORMAT) as tar:
        for name in names:
            tar.addfile(tarfile.TarInfo(name))
    return stream.getvalue()


def samples_in(data):
    with open_tar(io.BytesIO(data), "t.tar", may_be_compressed=True) as tar:
        return [(key, [*map(field_of, members)]) for key, members in by_key(tar)]


@pytest.mark.parametrize("stored", [bytes, gzip.compress])
def test_a_tar_is_grouped_by_key_and_must_be_whole(stored):
    data = tar_of("v1.0/a.jpg", "v1.0/a.0.txt", "README", ".hidden", "b.txt")
    assert samples_in(stored(data)) == [("v1.0/a", ["jpg", "0.txt"]), ("b", ["txt"])]
    with pytest.raises(UserError, match=r"t\.tar is damaged: it is cut short"):
        samples_in(stored(data[: 2 * tarfile.BLOCKSIZE]))


@pytest.mark.parametrize("read", [read_json, lambda path: list(json_items(path))])
def test_only_brackets_outside_strings_count_as_depth(tmp_path, read):
    texts = ['\\"[{' * 50_000, "\\", "[" * 40]  # The first spans several reads.
    (path := tmp_path / "t.json").write_text(json.dumps(texts))
    assert read(path) == texts
    path.write_text(json.dumps(texts)[:-1] + "," + "[" * 32 + "]" * 33)
    with pytest.raises(UserError, match="nested more than 32"):
        read(path)


def test_a_list_inside_a_document_may_not_repeat_a_key(tmp_path):
    (path := tmp_path / "t.json").write_text('{"rows": [{"a": 1}, {"b": {"c": 1, "c": 2}}]}')
    with pytest.raises(UserError, match=r"t\.json.*the key 'c' is given twice"):
        list(Opener().list_records(path, "rows"))
