"""Random stock models of each family, saved as the hub would hold them."""

import json

import tokenizers
import torch
import transformers as hf

from mmicl.config import validate
from mmicl.models.config import ModelConfig

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
VISION = SMALL | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
TEXT = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
T5 = {"model_type": "t5", "vocab_size": 288, "d_model": 32, "d_kv": 16, "d_ff": 64}
T5 |= {"num_layers": 2, "num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0}
QFORMER = SMALL | {"num_hidden_layers": 2, "vocab_size": 288, "max_position_embeddings": 64}
QFORMER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
QFORMER |= {"initializer_range": 0.2}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for c in m.content %}"
    "{% if c.type == 'image' %}PICTURE{% else %}{{ c.text }}{% endif %}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat_tokenizer(*special):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|pad|>", "<|start|>", "<|end|>", *special])
    return hf.TokenizersBackend(tokenizer_object=core, pad_token="<|pad|>", eos_token="<|pad|>")


def blip(model_class, text):
    def save(folder):
        config = model_class.config_class(
            vision_config=VISION | {"initializer_range": 0.1},
            qformer_config=dict(QFORMER),
            text_config=dict(text),
            num_query_tokens=3,
        )
        model = model_class(config)
        torch.nn.init.normal_(model.query_tokens)
        torch.nn.init.normal_(model.language_projection.weight, std=0.2)
        if text is T5:
            head = model.language_model.lm_head
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
        model.save_pretrained(folder)
        hf.ByT5Tokenizer(extra_ids=0).save_pretrained(folder)

    return save


def llava(folder):
    tokenizer = chat_tokenizer("<image>")
    config = hf.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=len(tokenizer) - 1,
        vision_feature_layer=-1,
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    pixels = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    hf.LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("PICTURE", "<image>"),
    ).save_pretrained(folder)


def qwen(version, **vision):
    def save(folder):
        marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
        tokenizer = chat_tokenizer(*marks)
        start, image, end, video = tokenizer.convert_tokens_to_ids(marks)
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
        text = TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope, "head_dim": 16}
        config = getattr(hf, f"{version}Config")(
            vision_config={"depth": 1, "num_heads": 2, "patch_size": 14} | vision,
            text_config=text | {"bos_token_id": None, "eos_token_id": None},
            image_token_id=image,
            video_token_id=video,
            vision_start_token_id=start,
            vision_end_token_id=end,
        )
        getattr(hf, f"{version}ForConditionalGeneration")(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        hf.Qwen2VLImageProcessorPil().save_pretrained(folder)
        template = {"chat_template": TEMPLATE.replace("PICTURE", "".join(marks[:3]))}
        (folder / "chat_template.json").write_text(json.dumps(template))

    return save


OPT = SMALL | {"model_type": "opt", "vocab_size": 259, "num_hidden_layers": 2, "ffn_dim": 64}
OPT |= {"word_embed_proj_dim": 32, "init_std": 0.2, "dropout": 0.0}
SAVERS = {
    "instructblip": blip(hf.InstructBlipForConditionalGeneration, T5),
    "blip2": blip(hf.Blip2ForConditionalGeneration, OPT),
    "llava": llava,
    "qwen2": qwen("Qwen2VL", embed_dim=32, hidden_size=32),
    # Its pictures also enter deeper layers, so embeddings alone do not reproduce it.
    "qwen3": qwen("Qwen3VL", hidden_size=32, out_hidden_size=32, deepstack_visual_indexes=[0]),
}
FAMILIES = {
    "t5": ("tiny", {}),
    "llama": ("tiny-decoder", {}),
    "instruction": ("instructblip", {"qformer_text": "instruction", "max_tokens": 2048}),
    "blip2": ("blip2", {"max_tokens": 1900}),
    "llava": ("llava", {}),
    "qwen2": ("qwen2", {"image_size": 56}),
}


def saved_model(name, root):
    if not (root / name).exists():
        torch.manual_seed(0)
        SAVERS[name](root / name)
    return root / name


def family_settings(family, root):
    name, settings = FAMILIES[family]
    origin = {"pretrained": str(saved_model(name, root))} if name in SAVERS else {"extends": name}
    return origin | settings


def family_config(family, root, **changes):
    return validate(ModelConfig, family_settings(family, root) | changes)
