"""Making what transformers 5 saved mean the same to transformers 4.57, and to other engines."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mmicl.io.files import to_json, write_bytes, writing
from mmicl.models.adapters.files import TOKENIZER_FILES, VOCABULARY_FILES
from mmicl.release import patch_positions
from mmicl.release.patch_positions import INDEX

Settings = dict[str, Any]

OLDER_TYPES = {
    "aria", "aya_vision", "blip-2", "chameleon", "cohere2_vision", "deepseek_vl",
    "deepseek_vl_hybrid", "emu3", "gemma3", "gemma3n", "glm4v", "glm4v_moe", "idefics2", "idefics3",
    "instructblip", "internvl", "janus", "lfm2_vl", "llama4", "llava", "llava_next",
    "llava_next_video", "llava_onevision", "mistral3", "mllama", "ovis2", "perception_lm",
    "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm", "vipllava",
}  # fmt: skip
"""The models with a chat template or a Q-Former that 4.57 has."""
_OTHER_PIXELS = {
    "cohere2_vision", "deepseek_vl", "deepseek_vl_hybrid", "janus", "lfm2_vl", "llama4",
    "perception_lm",
}  # fmt: skip
"""4.57 rounds or tiles their images otherwise, or has another processor for them."""
_OLDER_LANGUAGE_TYPES = {
    "cohere", "cohere2", "gemma", "gemma2", "gpt2", "gpt_oss", "granite", "lfm2", "llama",
    "mistral", "mixtral", "mt5", "opt", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
    "t5",
}  # fmt: skip
"""Beside those that are part of one of `OLDER_TYPES`, such as `gemma3_text`."""
_OLDER_KEYS = {
    "qwen3_vl_moe_text": {"num_experts": "num_local_experts"},
    "vipllava": {"vision_feature_layers": "vision_feature_layer"},
}
_NESTED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_TOWER_START = re.compile(
    r"^(?:model\.)?(?:vision_tower|vision_model)\.(?=embeddings|encoder|head|post_|pre_)"
)
_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
_USUAL_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def older_obstacle(config: Mapping[str, Any], *, is_whole: bool = True) -> str:
    """Why transformers 4.57 cannot run the model with this `config.json`, if it cannot.

    An adapter is not whole: it runs on its base's own files.
    """
    kind, text = config["model_type"], config.get("text_config") or {}
    if kind not in OLDER_TYPES:
        return f"4.57 has no `{kind}` models"
    if kind == "aria" or (kind in patch_positions.TYPES and not is_whole):
        return "in fp32, 4.57 gives this model's image patches the wrong positions"
    if kind in _OTHER_PIXELS:
        return "4.57 prepares this model's images otherwise"
    language = text.get("model_type", kind)
    if language not in _OLDER_LANGUAGE_TYPES and language.removesuffix("_text") not in OLDER_TYPES:
        return f"4.57 is not known to have its language model, `{language}`"
    if text.get("scale_decoder_outputs") not in (None, config.get("tie_word_embeddings")):
        return "4.57 would scale this T5's output wrongly"
    if kind == "qwen3_vl_moe" and _has_square_experts(config):
        return "its experts' weights are square, and 4.57 would read them transposed"
    return ""


def _has_square_experts(config: Mapping[str, Any]) -> bool:
    """Version 5 tells by their shape whether Qwen's experts are stored transposed."""
    text = config["text_config"]
    return text["hidden_size"] / text["moe_intermediate_size"] in (1, 2)


def rewrite_model(folder: Path) -> None:
    """The config, weights and generation settings of a stock model."""
    _edit(folder / "generation_config.json", _greedy)
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] in OLDER_TYPES:
        _edit(folder / "config.json", _with_older_keys)
        _rewrite_weights(folder, config)
        if config["model_type"] in patch_positions.TYPES:
            patch_positions.add_finer_table(folder)


def rewrite_processor(folder: Path, base: Path | None) -> None:
    """The tokenizers and the image settings. `base` has a tokenizer that was left unchanged."""
    images: Settings = {}
    if (path := folder / "processor_config.json").is_file():
        processor = json.loads(path.read_bytes())
        if images := processor.get("image_processor", {}):
            apart = _older_image_settings(images)
            apart["processor_class"] = processor["processor_class"]
            write_bytes(folder / "preprocessor_config.json", to_json(apart))
    if base:
        _copy_tokenizer(base, folder, images)
    for path in folder.rglob("tokenizer_config.json"):
        _edit(path, _older_tokenizer_settings)


def drop_local_paths(folder: Path) -> None:
    """transformers notes in its settings files where it loaded them from."""

    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: cleaned(item)
            for key, item in value.items()
            if not (isinstance(item, str) and item and key.endswith(("name_or_path", "_file")))
            or key == "base_model_name_or_path"
        }

    for path in folder.rglob("*config*.json"):
        _edit(path, cleaned)


def _edit(path: Path, change: Callable[[Settings], Settings]) -> None:
    """A file that needs no change keeps its bytes."""
    if (changed := change(json.loads(path.read_bytes()))) != json.loads(path.read_bytes()):
        write_bytes(path, to_json(changed))


def _greedy(generation: Settings) -> Settings:
    """Engines take a base's sampling and repetition penalty as defaults. mmicl applies neither."""
    kept = ("_token_id", "transformers_version")
    return {key: value for key, value in generation.items() if key.endswith(kept)}


def _with_older_keys(config: Settings) -> Settings:
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            config[key] = _with_older_keys(part)
    for older, newer in _OLDER_KEYS.get(config.get("model_type", ""), {}).items():
        config[older] = config[newer]
    return config | _older_rope(config.get("rope_parameters") or {})


def _older_rope(rope: Settings) -> Settings:
    if rope.keys() == {"full_attention", "sliding_attention"}:
        local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        return _older_rope(rope["full_attention"]) | local
    if "rope_theta" not in rope:
        return {}
    older: Settings = {
        key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope
    }
    scaling = {key: value for key, value in rope.items() if key not in older}
    return older | {"rope_scaling": scaling} if scaling.keys() - {"rope_type", "type"} else older


def _rewrite_weights(folder: Path, config: Settings) -> None:
    """Version 5 reads the older names and shapes too."""
    nests = config.get("vision_config", {}).get("model_type") in _NESTED_TOWERS
    transposes = config["model_type"] == "qwen3_vl_moe" and not _has_square_experts(config)
    transposed = _EXPERTS if transposes else ()

    def older_name(name: str) -> str:
        return _TOWER_START.sub(r"\g<0>vision_model.", name) if nests else name

    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as stored:
            names, metadata = list(stored.keys()), stored.metadata()
        if any(older_name(name) != name or name.endswith(transposed) for name in names):
            tensors = {
                older_name(name): weight.mT.contiguous() if name.endswith(transposed) else weight
                for name, weight in load_file(shard).items()
            }
            shard.unlink()  # The tensors are mapped from it.
            save_file(tensors, shard, metadata)
    if (folder / INDEX).is_file():
        index = json.loads((folder / INDEX).read_bytes())
        index["weight_map"] = {older_name(name): at for name, at in index["weight_map"].items()}
        write_bytes(folder / INDEX, to_json(index))


def _older_image_settings(images: Settings) -> Settings:
    """4.57's Qwen processor ignores `size`."""
    if not images["image_processor_type"].startswith("Qwen2VL"):
        return dict(images)
    size = images["size"]
    return images | {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}


def _copy_tokenizer(base: Path, folder: Path, images: Settings) -> None:
    """The base's own files, but for what we keep in them: image settings, and the template."""
    saved = json.loads((folder / "tokenizer_config.json").read_bytes())
    for name in (*TOKENIZER_FILES, *VOCABULARY_FILES):
        if (base / name).is_file():
            with writing(folder / name):
                shutil.copyfile(base / name, folder / name)

    def with_ours(settings: Settings) -> Settings:
        if "chat_template" in settings:
            settings["chat_template"] = (folder / "chat_template.jinja").read_text("utf-8")
        return settings | {key: saved[key] for key in saved.keys() & images.keys()}

    _edit(folder / "tokenizer_config.json", with_ours)


def _older_tokenizer_settings(settings: Settings) -> Settings:
    """In 4.57, `extra_special_tokens` holds the tokens that have a name, such as `image_token`."""
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings.pop("model_specific_special_tokens", None)
    named = {
        key: token
        for key, token in settings.items()
        if key.endswith("_token") and isinstance(token, str) and key not in _USUAL_TOKENS
    }
    if named:
        settings["extra_special_tokens"] = named | settings.get("extra_special_tokens", {})
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return settings
