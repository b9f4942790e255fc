import psutil
import transformers as hf

from mmicl.models.config import ModelConfig
from mmicl.models.loading import build_model
from tiny_models import T5, blip


def test_weights_for_zero_3_stay_in_their_files_until_they_are_partitioned(tmp_path):
    blip(hf.InstructBlipForConditionalGeneration, T5)(tmp_path)
    backbone = build_model(ModelConfig(pretrained=str(tmp_path)), None).backbone
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if str(tmp_path) in m.path]
    spans = [range(*(int(end, 16) for end in m.addr.split("-"))) for m in maps]
    assert all(any(p.data_ptr() in span for span in spans) for p in backbone.parameters())
