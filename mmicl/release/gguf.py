"""A full export as llama.cpp's files, made by llama.cpp's own converter, and their command."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from mmicl.io.errors import UserError, note
from mmicl.io.files import to_json, write_bytes
from mmicl.models.backbone import Backbone
from mmicl.models.chat.backbone import Chat
from mmicl.models.chat.processor import Processor
from mmicl.release.provenance import served_name

CONVERTER = "convert_hf_to_gguf.py"
TYPES = {"auto": "f16", "fp16": "f16", "bf16": "bf16", "fp32": "f32", "q8_0": "q8_0"}
"""The converter's name for each of an export's precisions."""
_MOST_CONTEXT = 32768
_REPLACED = ("chat_template.jinja", "preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Layout:
    """How llama.cpp is set so that an image takes the tokens that it takes in mmicl."""

    written: str
    """What the model's template writes for an image. llama.cpp writes that itself."""
    around: str = ""
    """What the model's processor adds on each side, and llama.cpp does not."""
    flags: tuple[str, ...] = ()
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    """Changes to those that the converter reads."""
    tile: int = 0
    longest: int = 0
    """In pixels: a tile's side, if the model has tiles, and the longer side of all its tiles."""
    caution: str = ""

    def resized(self, image: Image.Image) -> Image.Image:
        """Stretched over its tiles, as in training. Some builds of llama.cpp would pad it."""
        if not self.tile:
            return image
        sides = (max(1, self.longest * side // max(image.size)) for side in image.size)
        width, height = (side + -side % self.tile for side in sides)
        return image.resize((width, height), Image.Resampling.LANCZOS)


def _smolvlm(processor: Processor) -> Layout:
    images, image = processor.stock.image_processor, processor.stock.image_token
    tile, longest = images.max_image_size["longest_edge"], images.size["longest_edge"]
    if tile != (theirs := processor.stock_config.vision_config.image_size):
        raise UserError(f"It takes only tiles of {theirs} pixels, and these have {tile}.")
    if images.do_image_splitting and longest > tile:
        return Layout(
            image,
            tile=tile,
            longest=longest,
            caution="Build 9222 shrinks the overview of a tiled image without smoothing it. That "
            "turns some unsure readings, which `mmicl verify` reports.",
        )
    if not processor.config.blank_line:
        raise UserError(
            "It writes a blank line before an image of one tile, and this model was not taught "
            "one. Train on from it with model.blank_line=true."
        )
    return Layout(
        f"\n\n{image}",
        flags=("--image-max-tokens", str(processor.stock.image_seq_len)),
        image_settings={"size": {"longest_edge": 0}},  # No tiles are cut, and the overview is left.
        tile=tile,
        longest=tile,
        caution="Build 9222 shows it each image once, as it was trained. Some later builds show "
        "the one tile twice, which `mmicl verify` reports.",
    )


def _gemma(processor: Processor) -> Layout:
    if processor.config.tiling:
        raise UserError("It does not cut Gemma's images into crops, as this model needs.")
    side = processor.stock_config.vision_config.image_size
    return Layout(processor.stock.boi_token, around="\n\n", tile=side, longest=side)


def _qwen(processor: Processor) -> Layout:
    images = processor.stock.image_processor
    area = (images.patch_size * images.merge_size) ** 2
    fewest, most = (images.size[key] // area for key in ("shortest_edge", "longest_edge"))
    flags = "--image-min-tokens", str(max(fewest, 1)), "--image-max-tokens", str(most)
    return Layout("<|vision_start|><|image_pad|><|vision_end|>", flags=flags)


_LAYOUTS: Mapping[str, Callable[[Processor], Layout]] = {
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
    "gemma3": _gemma,
    "qwen2_vl": _qwen,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
}


def _as_chat(backbone: Backbone) -> Chat:
    if not isinstance(backbone, Chat):
        raise UserError("It has no Q-Former models.")
    return backbone


def layout_of(backbone: Backbone) -> Layout:
    """Refuses, with the reason, what llama.cpp would run wrongly."""
    backbone = _as_chat(backbone)
    processor, kind = backbone.tokens.processor, backbone.tokens.processor.stock_config.model_type
    if kind not in _LAYOUTS:
        raise UserError(f"It is not known to lay out the images of {kind} as transformers does.")
    if not backbone.config.prompt_format.turns:
        raise UserError("It takes chats, and this model has the flat format, mic.")
    if backbone.tokens.template.ending:
        raise UserError("A chat request cannot close the reasoning that this template opens.")
    layout = _LAYOUTS[kind](processor)
    for name in backbone.config.changed("image_size processor"):
        raise UserError(f"It prepares images itself, and cannot follow model.{name}.")
    return layout


def check(backbone: Backbone) -> None:
    try:
        layout_of(backbone)
    except UserError as error:
        raise UserError(f"llama.cpp cannot run this model faithfully. {error}") from None


def chat_template(backbone: Chat) -> str:
    """The model's own, for turns as llama-server hands them over."""
    layout, template = layout_of(backbone), backbone.tokens.template
    start = files("mmicl.release").joinpath("llama_cpp_chat.jinja").read_text("utf-8")
    options = [f"{{% set {key} = {json.dumps(on)} %}}" for key, on in template.options.items()]
    written, around = json.dumps(layout.written), json.dumps(layout.around)
    marked = f"{{% filter replace({written}, {around} + chat.marker + {around}) %}}"
    own = template.processor.chat_template.removesuffix("\n")  # As Jinja does at a template's end.
    return "".join([start, *options, marked, own, "{% endfilter %}"])


@dataclass(frozen=True)
class Conversion:
    """The converter that the user has named, and the precision of its files."""

    converter: Path
    precision: str

    @classmethod
    def of(cls, checkout: str | None, precision: str) -> "Conversion":
        if not checkout:
            raise UserError(
                f"The gguf form is made by llama.cpp's {CONVERTER}. Name a checkout of llama.cpp "
                "with --llama-cpp FOLDER."
            )
        if not (converter := Path(checkout, CONVERTER).absolute()).is_file():
            raise UserError(f"{checkout} has no {CONVERTER}. Give a checkout of llama.cpp.")
        return cls(converter, precision)

    def write(self, backbone: Backbone, folder: Path) -> None:
        """Add the model's and the projector's files to a full export."""
        chat = _as_chat(backbone)
        images = chat.tokens.processor.stock.image_processor.to_dict()
        images |= layout_of(chat).image_settings
        kept = [path for path in folder.iterdir() if path.name not in _REPLACED]
        with TemporaryDirectory() as scratch:
            source = Path(scratch, served_name(folder))  # The converter names the model after it.
            source.mkdir()
            for path in kept:
                (source / path.name).symlink_to(path.absolute())
            write_bytes(source / "chat_template.jinja", chat_template(chat).encode())
            write_bytes(source / "preprocessor_config.json", to_json(images))
            model, projector = _file_names(folder)
            self._run(source, folder / model)
            self._run(source, folder / projector, "--mmproj")

    def _run(self, source: Path, result: Path, *flags: str) -> None:
        note(f"Converting to {result.name}")
        options = ["--outtype", TYPES[self.precision], "--outfile", str(result), *flags]
        ended = subprocess.run(
            [sys.executable, self.converter, source, *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
        if ended.returncode or not result.is_file():
            lines = ended.stderr.decode(errors="replace").strip().splitlines() or ["no cause given"]
            raise UserError(
                f"{self.converter} did not write {result.name}: {lines[-1]:.300}\n"
                "It runs in mmicl's Python. Install there what it lacks, or name a newer checkout."
            )


def _file_names(folder: Path) -> tuple[str, str]:
    name = served_name(folder)
    return f"{name}.gguf", f"mmproj-{name}.gguf"


def is_gguf(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _file_names(folder))


def command(backbone: Chat, folder: Path, form: str) -> str:
    """To be run in the export's `folder`. Refuses, with the reason, what llama.cpp runs wrongly."""
    layout, (model, projector) = layout_of(backbone), _file_names(folder)
    if form == "adapter":
        raise UserError("It needs whole weights. Export the run with --form gguf.")
    context = min(backbone.tokens.context or _MOST_CONTEXT, _MOST_CONTEXT)
    lines = [
        ["--model", model, "--mmproj", projector],
        ["--alias", served_name(folder), "--host", "127.0.0.1", "--port", "8000"],
        ["--ctx-size", str(context), "--parallel", "1", "--jinja", "--temp", "0", *layout.flags],
    ]
    serving = "llama-server " + " \\\n  ".join(map(shlex.join, lines))
    if is_gguf(folder):
        return serving
    converting = "mmicl export . --form gguf --llama-cpp ~/llama.cpp --out ../gguf && cd ../gguf"
    return f"{converting}\n{serving}"
