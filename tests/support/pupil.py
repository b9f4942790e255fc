"""A tiny chat model that can be taught made-up labels in seconds, and classes to teach it on.

A pretrained model already has heads that look one token back and heads that copy. Learning those
from nothing takes thousands of steps, so this one is given them. Nothing in it compares two
images: only training can add that.
"""

import numpy as np
import tokenizers
import torch
import transformers as hf
from PIL import Image

from helpers import image
from mmicl.episodes.fewshot import label_words

WIDTH, SIDE = 64, 8
TEMPLATE = (
    "{% for m in messages %}{% for c in m.content %}"
    "{{ '<image>' if c.type == 'image' else c.text ~ ' ' }}{% endfor %}"
    "{{ '<end>' if m.role == 'assistant' }}{% endfor %}"
)


def alike_classes(root, classes, images):
    """Each class is one pattern under noise."""
    rng = np.random.default_rng(0)
    for name in range(classes):
        (root / f"kind_{name}").mkdir(parents=True)
        for number in range(images):
            pixels = np.asarray(image(name, (SIDE, SIDE))) + rng.normal(0, 10, (SIDE, SIDE, 3))
            noisy = Image.fromarray(pixels.clip(0, 255).astype("uint8"))
            noisy.save(root / f"kind_{name}" / f"{number}.png")
    return root


@torch.no_grad()
def save_pupil(folder):
    torch.manual_seed(0)
    words = ["?", *(w for split in ("train", "validation", "test") for w in label_words(split))]
    vocabulary = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(["<pad>", "<end>", "<image>"])
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, pad_token="<pad>", eos_token="<pad>")
    small = {"hidden_size": WIDTH, "intermediate_size": 8, "num_attention_heads": 1}
    vision = {"model_type": "clip_vision_model", "image_size": SIDE, "patch_size": SIDE}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "attention_bias": True}
    config = hf.LlavaConfig(
        vision_config=small | vision | {"num_hidden_layers": 1},
        text_config=small | text | {"num_hidden_layers": 2, "tie_word_embeddings": True},
        image_token_index=len(tokenizer) - 1,
        vision_feature_layer=-1,
        projector_hidden_act="linear",
        tie_word_embeddings=True,
    )
    model = hf.LlavaForConditionalGeneration(config)

    seen = (torch.arange(WIDTH) < WIDTH // 2).float()  # Images and words each have half the width.
    model.get_input_embeddings().weight.normal_(std=0.3).mul_(1 - seen)
    projector = model.model.multi_modal_projector
    projector.linear_1.weight.copy_(torch.eye(WIDTH))
    projector.linear_2.weight.copy_(torch.diag(0.3 * seen))
    looks_back, copies = (layer.self_attn for layer in model.get_decoder().layers)
    for head, carried in ((looks_back, seen), (copies, 1 - seen)):
        head.v_proj.weight.copy_(torch.eye(WIDTH))
        head.o_proj.weight.copy_(torch.diag(0.3 * carried))
    turn = model.get_decoder().rotary_emb.inv_freq
    fast = torch.where(torch.arange(WIDTH // 2) < 8, 8.0, 0.0)
    looks_back.q_proj.bias.copy_(torch.cat([fast, 0 * fast]))
    looks_back.k_proj.bias.copy_(torch.cat([fast * turn.cos(), fast * turn.sin()]))

    model.save_pretrained(folder)
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SIDE),
        tokenizer,
        patch_size=SIDE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder
