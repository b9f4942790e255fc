from collections import Counter
from pathlib import Path

from helpers import built
from jobs import log_of, run
from mmicl.shards.verify import verify


def test_one_mixed_build_over_the_real_samples_trains(samples, world, tmp_path):
    config = Path(__file__).with_name("samples.yaml")
    dataset = built(config, tmp_path / "set", f"root={samples}", "workers=2", "episodes=600")
    assert verify(dataset) == []
    rows = {name: source["rows"] for name, source in dataset.manifest.sources.items()}
    expected = {"caltech101": 2400, "omniglot": 600, "vqav2": 39, "refcoco": 85, "vsr": 19}
    # Nine of VSR's 28 photographs are in COCO's validation split, and so are not trained on.
    expected |= {"nlvr": 303, "iconqa": 90, "puzzlevqa": 400, "raven": 40}
    assert {name: rows[name] for name in expected} == expected
    assert Counter(e.source for e in dataset.episodes("train")).keys() == rows.keys()
    assert len(log_of(run(world, tmp_path / "set", tmp_path / "run"), "loss")) == 4


def test_the_mic_preset_names_every_source_that_is_missing(cli, tmp_path):
    message = cli("build", "mic", f"root={tmp_path}", "--out", tmp_path / "out", status=2).err
    assert all(f"{name}: {tmp_path}" in message for name in ("coco", "vcr", "msrvtt_qa", "llava"))
