"""A model that is not ours: BLIP's VQA model."""

import pytest
import torch
import transformers as hf

import mmicl
from helpers import image
from mmicl.episodes.replies import CutReply
from tiny_models import SMALL, VISION


@torch.no_grad()
def test_blip_vqa_equals_the_stock_model_and_sees_every_image(tmp_path):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[DEC]", "what", "is", "cat", "dog"]
    text = SMALL | {"vocab_size": 10, "num_hidden_layers": 1, "bos_token_id": 5, "sep_token_id": 3}
    wide = {"initializer_range": 0.3}
    config = hf.BlipConfig(text_config=text | wide, vision_config=VISION | wide, **wide)
    stock = hf.BlipForQuestionAnswering(config).eval()
    pixels = hf.BlipImageProcessorPil(size={"height": 32, "width": 32})
    for part in (stock, pixels, hf.BertTokenizer({word: n for n, word in enumerate(words)})):
        part.save_pretrained(tmp_path)
    model = mmicl.load(tmp_path)
    ((ours, _),) = model.score([[image(1), ". what is"]], [["cat", "dog dog"]])
    given = pixels(image(1), return_tensors="pt").pixel_values
    theirs = stock(torch.tensor([[2, 6, 7, 3]]), given, labels=torch.tensor([[5, 8, 3]])).loss
    assert ours == pytest.approx(-2 * float(theirs), rel=1e-4)
    one, other = model.score([[image(n), image(1), "what"] for n in (2, 3)], [["cat"]] * 2)
    assert one != other
    words = stock.generate(torch.tensor([[2, 6, 7, 3]]), given, max_new_tokens=2)[0].tolist()
    (reply,) = model.generate([[image(1), ". what is"]], max_new_tokens=2)
    assert isinstance(reply, CutReply) == (words[-1] != 3)
