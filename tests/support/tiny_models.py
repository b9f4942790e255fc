"""Random stock models of each family, saved as the hub would hold them."""

import json

import tokenizers
import torch
import transformers as hf

from mmicl.io.config import validate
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


def chat_tokenizer(*special, **named):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {c: n for n, c in enumerate([*alphabet, "ĊĊ"])}  # Two line ends are one token.
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|pad|>", "<|start|>", "<|end|>", *special, *named.values()])
    return hf.TokenizersBackend(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|pad|>", extra_special_tokens=named
    )


def blip(model_class, text, queries=3):
    def save(folder):
        config = model_class.config_class(
            vision_config=VISION | {"initializer_range": 0.1},
            qformer_config=dict(QFORMER),
            text_config=dict(text),
            num_query_tokens=queries,
        )
        model = model_class(config)
        torch.nn.init.normal_(model.query_tokens)
        torch.nn.init.normal_(model.language_projection.weight, std=0.2)
        if text["model_type"] == "t5":
            head = model.language_model.lm_head
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
        model.save_pretrained(folder)
        hf.ByT5Tokenizer(extra_ids=0).save_pretrained(folder)

    return save


def flan_t5_instructblip(folder):
    """With the real tokenizer and number of slots, so that prompts are as long as for XL."""
    blip(hf.InstructBlipForConditionalGeneration, T5 | {"vocab_size": 32128}, 32)(folder)
    for path in folder.glob("*token*"):
        path.unlink()
    hf.AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(folder)
    return folder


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


def save_chat(folder, model_class, config, tokenizer, pixels, template, **processor):
    model = model_class(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts at zero, and would hide the images.
            torch.nn.init.normal_(weight, std=0.3)
    for part in (model, tokenizer, pixels):
        part.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "processor_config.json").write_text(json.dumps(processor))


def qwen(version, text=(), template=TEMPLATE, **vision):
    def save(folder):
        marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
        tokenizer = chat_tokenizer(*marks)
        start, image, end, video = tokenizer.convert_tokens_to_ids(marks)
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
        rope |= {"partial_rotary_factor": 1.0}
        own = TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope, "head_dim": 16}
        config = getattr(hf, f"{version}Config")(
            vision_config={"depth": 2, "num_heads": 2, "patch_size": 14, "initializer_range": 0.2}
            | vision,
            text_config=own | {"bos_token_id": None, "eos_token_id": None} | dict(text),
            image_token_id=image,
            video_token_id=video,
            vision_start_token_id=start,
            vision_end_token_id=end,
        )
        model_class = getattr(hf, f"{version}ForConditionalGeneration")
        marked = template.replace("PICTURE", "".join(marks[:3]))
        save_chat(folder, model_class, config, tokenizer, hf.Qwen2VLImageProcessorPil(), marked)

    return save


def gemma3(folder):
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = chat_tokenizer(**marks)
    window = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        vision_config=VISION | {"vision_use_head": False},
        text_config=TEXT | window | {"vocab_size": len(tokenizer), "head_dim": 16},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in marks.items()},
    )
    pixels = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    parts = config, tokenizer, pixels, TEMPLATE.replace("PICTURE", "<boi>")
    save_chat(folder, hf.Gemma3ForConditionalGeneration, *parts, image_seq_length=4)


def internvl(folder):
    tokenizer = chat_tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        vision_config=dict(VISION),
        text_config=TEXT | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    pixels = hf.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32})
    parts = config, tokenizer, pixels, TEMPLATE.replace("PICTURE", "<IMG_CONTEXT>\n")
    save_chat(folder, hf.InternVLForConditionalGeneration, *parts, image_seq_length=4)


def onevision(folder):
    tokenizer = chat_tokenizer(image_token="<image>", video_token="<video>")
    grids = [[32, 32], [32, 64], [64, 32], [64, 64]]
    config = hf.LlavaOnevisionConfig(
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=TEXT | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grids,
    )
    size = {"height": 32, "width": 32}
    pixels = hf.LlavaOnevisionImageProcessorPil(size=size, image_grid_pinpoints=grids)
    parts = config, tokenizer, pixels, TEMPLATE.replace("PICTURE", "<image>")
    settings = {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}
    save_chat(folder, hf.LlavaOnevisionForConditionalGeneration, *parts, **settings)


def smolvlm(version):
    def save(folder):
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        marks = "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"
        tokenizer = chat_tokenizer(*marks, *tiles)
        config = getattr(hf, f"{version}Config")(
            vision_config=dict(VISION),
            text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        )
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        pixels = getattr(hf, f"{version}ImageProcessorPil")(**sizes)
        parts = config, tokenizer, pixels, TEMPLATE.replace("PICTURE", "<image>")
        save_chat(
            folder, getattr(hf, f"{version}ForConditionalGeneration"), *parts, image_seq_len=4
        )

    return save


# Only the turn that is being written has a reasoning block, as in Qwen3.5's.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
    "{% for c in m.content %}{% if c.type == 'image' %}PICTURE{% else %}{{ c.text }}{% endif %}"
    "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}{% endif %}"
)
MERGED = {"hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 64}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
RECURRENT |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
OPT = SMALL | {"model_type": "opt", "vocab_size": 259, "num_hidden_layers": 2, "ffn_dim": 64}
OPT |= {"word_embed_proj_dim": 32, "init_std": 0.2, "dropout": 0.0}
SAVERS = {
    "instructblip": blip(hf.InstructBlipForConditionalGeneration, T5),
    "blip2": blip(hf.Blip2ForConditionalGeneration, OPT),
    "llava": llava,
    "qwen2": qwen("Qwen2VL", embed_dim=32, hidden_size=32),
    "qwen2.5-vl": qwen("Qwen2_5_VL", **MERGED, window_size=56, fullatt_block_indexes=[1]),
    "qwen3-vl": qwen("Qwen3VL", **MERGED, deepstack_visual_indexes=[0, 1]),
    "qwen3.5": qwen("Qwen3_5", RECURRENT, THINKING, **MERGED),
    "gemma3": gemma3,
    "internvl": internvl,
    "llava-onevision": onevision,
    "smolvlm": smolvlm("Idefics3"),
    "smolvlm2": smolvlm("SmolVLM"),
}
CHAT_PRESETS = list(SAVERS)[4:]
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


def saved_dinov2(root):
    if not (folder := root / "dinov2-encoder").exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        hf.Dinov2Model(hf.Dinov2Config(**sizes)).save_pretrained(folder)
    return folder
