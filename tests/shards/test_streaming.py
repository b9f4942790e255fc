"""Training on self-contained shards is training on the data set that they came from."""

import pytest
import webdataset

from jobs import StopAfter, assert_same_run, log_of, run
from mmicl.shards.reader import Dataset
from mmicl.shards.streaming import open_dataset
from mmicl_data.exports.data import export_data


@pytest.fixture(scope="module")
def shards(data, tmp_path_factory):
    export_data(Dataset(data), out := tmp_path_factory.mktemp("shards"), "webdataset")
    return out


def test_an_export_trains_validates_and_resumes_as_its_data_set(world, shards, trained, tmp_path):
    more = "cache.enabled=false", "validation.every=4"
    with pytest.raises(SystemExit):
        run(world, shards, tmp_path, *more, stop=StopAfter(2))
    assert_same_run(run(world, shards, tmp_path, *more), trained)
    assert log_of(tmp_path, "validation_loss")[-1] > 0


def test_shards_that_stock_webdataset_wrote_train_alike(world, shards, trained, tmp_path):
    source = webdataset.WebDataset(f"{shards}/train-000000.tar", shardshuffle=False)
    with webdataset.TarWriter(f"{tmp_path}/mine.tar") as writer:
        for sample in source:
            writer.write(sample | {"pkl": b"never unpickled"})
    first, cached = (open_dataset(tmp_path).manifest for _ in range(2))
    assert first == cached
    assert_same_run(run(world, tmp_path, tmp_path / "run", "cache.enabled=false"), trained)
