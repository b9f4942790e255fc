"""Tiny random models of the types that have no preset, from transformers' own default configs."""

import json
from dataclasses import dataclass, field, replace

import torch
import transformers as hf

from tiny_models import SAVERS, TEMPLATE, chat_tokenizer, saved_model

SIZES = {
    32: "hidden_size out_hidden_size text_hidden_size projector_hidden_size projection_dim "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size "
    "image_token_embed_dim base_channels",
    16: "head_dim global_head_dim num_position_embeddings",
    8: "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers depth num_attention_heads num_key_value_heads num_heads "
    "num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    0.2: "initializer_range",
}
SHRUNK = {name: size for size, names in SIZES.items() for name in names.split()}
SQUARE = {"image_size": 32, "patch_size": 8}
SIDES = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
MROPE = {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}
BOTH = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
QWEN_MARKS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN_MARKS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}


@dataclass
class Tiny:
    """What a type needs beside `SHRUNK`. A token named X_token sets the config's X_token_id."""

    pixels: str
    image: dict = field(default_factory=dict)
    marks: dict = field(default_factory=lambda: {"image_token": "<image>"})
    marker: str = "<image>"
    text: dict = field(default_factory=dict)
    vision: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    processor: dict = field(default_factory=dict)


def gridded(pixels="Qwen2VL", patch=14, marks=QWEN_MARKS, marker=None, image=(), **more):
    marker = marker or "<|vision_start|>" + marks["image_token"] + "<|vision_end|>"
    image = {"patch_size": patch, "size": {"shortest_edge": 32**2, "longest_edge": 768**2}} | dict(
        image
    )
    return Tiny(pixels, image, marks, marker, **more)


def glm(pixels="Glm4v", **more):
    marks = {"image_token": "<|image|>", "video_token": "<|video|>"}
    marks |= {"image_start_token": "<|begin_of_image|>", "image_end_token": "<|end_of_image|>"}
    marks |= {"video_start_token": "<|begin_of_video|>", "video_end_token": "<|end_of_video|>"}
    marker = "<|begin_of_image|><|image|><|end_of_image|>"
    return gridded(pixels, 14, marks, marker, text=MROPE, **more)


def gemma4(**text):
    marks = {
        f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "boa", "eoa", "audio")
    }
    kinds = ["sliding_attention", "full_attention"] * 3
    text |= {"layer_types": kinds, "num_hidden_layers": 6, "sliding_window": 20}
    return Tiny(
        "Gemma4",
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        marks | {"video_token": "<|video|>"},
        text=text | {"global_head_dim": 16},
        vision={"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 512},
        config={"vision_config": hf.Gemma4VisionConfig().to_dict()},
        processor={"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}},
    )


def pixtral(marks, marker):
    return Tiny(
        "Pixtral",
        {"patch_size": {"height": 8, "width": 8}, "size": {"longest_edge": 64}},
        marks,
        marker,
        vision={"image_size": 64, "patch_size": 8},
        processor={"patch_size": 8, "spatial_merge_size": 2},
    )


CLIP = {"patch_size": 8, "vision_feature_select_strategy": "default"}
CLIP |= {"num_additional_image_tokens": 1}
GRIDS = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
DEEP = {"deepstack_visual_indexes": [0]}
WINDOWS = {"window_size": 56, "fullatt_block_indexes": [1]}
PIXTRAL = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]"}
PIXTRAL |= {"image_end_token": "[IMG_END]"}
TYPES = {
    "aria": Tiny(
        "Aria",
        vision={"image_size": 980, "patch_size": 49},
        config={"projector_patch_to_query_dict": {400: 4}},
        processor={"size_conversion": {980: 4}},
    ),
    "aya_vision": Tiny(
        "GotOcr2",
        SIDES | {"max_patches": 2},
        {"image_token": "<|IMG_PATCH|>", "marker_token": "<image>"},
        text=BOTH | {"logit_scale": 1.0},
        vision=SQUARE,
        config={"alignment_intermediate_size": 32},
        processor={"patch_size": 8, "img_size": 32, "downsample_factor": 2},
    ),
    "cosmos3_omni": gridded(
        patch=16, text=MROPE, vision=DEEP, processor={"processor_class": "Qwen3VLProcessor"}
    ),
    "deepseek_vl": Tiny("DeepseekVL", SIDES, vision=SQUARE, processor={"num_image_tokens": 16}),
    "exaone4_5": gridded(text=BOTH, vision=WINDOWS),
    "gemma4": gemma4(num_kv_shared_layers=2),
    "gemma4 two-way": gemma4(use_bidirectional_attention="vision", hidden_size_per_layer_input=0),
    "glm46v": glm("Glm46V"),
    "glm4v": glm(),
    "glm4v_moe": glm(),
    "glm_ocr": glm("Glm46V", processor={"processor_class": "Glm46VProcessor"}),
    "granite_docling": Tiny(
        "GraniteDocling",
        SIDES | {"max_patches": 2},
        text={"embedding_multiplier": 1.0, "logits_scaling": 1.0, "attention_multiplier": 0.25},
        vision=SQUARE | {"scale_factor": 2, "use_fine_route": False},
        processor={"image_seq_len": 4},
    ),
    "hunyuan_vl": gridded(
        "HunYuanVL",
        16,
        {"image_token": "<image>", "image_start_token": "<s>", "image_end_token": "<e>"},
        "<s><image><e>",
        text={"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [2, 2, 2, 2]}},
        vision={"max_image_size": 256},
    ),
    "hyperclovax_vision_v2": gridded(vision=WINDOWS),
    "janus": Tiny(
        "Janus",
        SIDES,
        {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        vision=SQUARE | {"num_image_tokens": 16},
        config={"vq_config": {"channel_multiplier": [1], "num_embeddings": 8, "base_channels": 32}},
        processor={"num_image_tokens": 16},
    ),
    "lfm3_vl": gridded(
        patch=16,
        text={"layer_types": ["conv", "full_attention"]},
        vision={"layer_types": ["conv", "full_attention"]},
    ),
    "lighton_ocr": pixtral(PIXTRAL, "[IMG]"),
    "llava_next": Tiny("LlavaNext", CROPPED | GRIDS, vision=SQUARE, config=GRIDS, processor=CLIP),
    "llava_onevision1_5": gridded(image={"temporal_patch_size": 1}),
    "mistral3": pixtral(PIXTRAL, "[IMG]"),
    "paddleocr_vl": gridded("PaddleOCRVL", text=MROPE, vision={"image_size": 56}),
    "qianfan_ocr": Tiny(
        "GotOcr2",
        SIDES | {"max_patches": 2},
        {"image_token": "<c>", "context_image_token": "<c>", "marker_token": "<image>"}
        | {"start_image_token": "<img>", "end_image_token": "</img>"},
        vision=SQUARE,
        config={"image_seq_length": 4},
        processor={"image_seq_length": 4},
    ),
    "qwen3_5_moe": gridded(patch=16, text=MROPE | RECURRENT),
    "qwen4": gridded(patch=16, text=MROPE | RECURRENT | {"indexer_head_dim": 16}),
    "qwen4_moe": gridded(patch=16, text=MROPE | RECURRENT | {"indexer_head_dim": 16}),
    "ernie4_5_vl_moe": gridded(
        "Ernie4_5_VLMoe",
        marks={
            "image_token": "<|IMAGE_PLACEHOLDER|>",
            "video_token": "<v>",
            "image_start_token": "<|IMAGE_START|>",
            "image_end_token": "<|IMAGE_END|>",
            "video_start_token": "<vs>",
            "video_end_token": "<ve>",
        },
        marker="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        text={
            "rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [3, 3, 2]},
            "moe_intermediate_size": [32, 32],
            "moe_k": 2,
        },
    ),
    "ovis2": Tiny(
        "Ovis2",
        SIDES,
        {"image_token": "<IMG_ATOM>", "m_token": "<image>"},
        vision=SQUARE,
        config={"visual_indicator_token_ids": [1, 2, 3, 4, 5]},
        processor={"image_seq_length": 16},
    ),
    "qwen3_vl_moe": gridded(patch=16, text=MROPE, vision=DEEP),
    "video_llama_3": gridded("VideoLlama3", 16),
    "vipllava": Tiny(
        "CLIP", CROPPED, vision=SQUARE, config={"vision_feature_layer": [-1, -2]}, processor=CLIP
    ),
}
NEED_TORCHVISION = {
    "cohere2_vision": Tiny(
        "Cohere2Vision",
        SIDES | {"max_patches": 2, "patch_size": 2},
        {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "img_line_break")},
        text=BOTH | {"logit_scale": 1.0},
        vision=SQUARE,
        config={"alignment_intermediate_size": 32},
    ),
    "gemma4_unified": replace(
        gemma4(use_bidirectional_attention="vision"),
        pixels="Gemma4Unified",
        vision={
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 32,
            "output_proj_dims": 32,
        },
        config={"vision_config": hf.Gemma4UnifiedVisionConfig().to_dict()},
    ),
    "lfm2_vl": Tiny(
        "Lfm2Vl",
        {"min_image_tokens": 4, "max_image_tokens": 16, "tile_size": 128},
        text={"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    ),
    "llama4": Tiny(
        "Llama4",
        SIDES | {"max_patches": 2},
        {"image_token": "<|patch|>", "marker_token": "<|image|>"},
        "<|image|>",
        text={"intermediate_size_mlp": 32, "no_rope_layers": [1, 0], "moe_layers": [1]},
        vision=SQUARE
        | {"intermediate_size": 128, "vision_output_dim": 32}
        | {"projector_input_dim": 32, "projector_output_dim": 32},
        processor={"patch_size": 8},
    ),
}
TYPES |= NEED_TORCHVISION


def shrunk(settings, vocabulary):
    """Every size that a config has is made small. Token ids that it cannot hold are dropped."""
    small = {}
    for name, value in settings.items():
        if name.endswith("_config") and isinstance(value, dict):
            if name != "per_layer_config":
                small[name] = shrunk(value, vocabulary)
        elif name.startswith("vocab_size"):
            small[name] = vocabulary
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            small[name] = value and 0
        elif "layer_types" not in name:
            small[name] = SHRUNK.get(name, value)
    return small


def save(name, folder):
    tiny, model_type = TYPES[name], name.split()[0]
    tokenizer = chat_tokenizer(**tiny.marks)
    defaults = hf.AutoConfig.for_model(model_type).to_dict() | tiny.config
    settings = shrunk(defaults, len(tokenizer))
    for mark, token in tiny.marks.items():
        for key in settings.keys() & {f"{mark}_id", f"{mark}_index"}:
            settings[key] = tokenizer.convert_tokens_to_ids(token)
    settings["text_config"] |= tiny.text
    settings["vision_config"] |= tiny.vision
    config = hf.AutoConfig.for_model(**settings)
    backend = "" if name in NEED_TORCHVISION else "Pil"
    pixels = getattr(hf, f"{tiny.pixels}ImageProcessor{backend}")(**tiny.image)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1 and weight.std() < 0.05:  # It would hide the images, or a wrong mask.
            torch.nn.init.normal_(weight, std=0.2)
    for part in (model, tokenizer, pixels):
        part.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("PICTURE", tiny.marker))
    (folder / "processor_config.json").write_text(json.dumps(tiny.processor))


def saved_type(name, root):
    """One of `TYPES`, or of `tiny_models.SAVERS`."""
    if name in SAVERS:
        return saved_model(name, root)
    if not (root / name).exists():
        torch.manual_seed(0)
        save(name, root / name)
    return root / name
