"""Writing a model as a folder that others can load. An export checks itself before it is named."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmicl.episodes.prompt import declare, frame
from mmicl.io.errors import TrainingError, UserError
from mmicl.io.files import to_json, write_bytes, writing
from mmicl.io.images.sets import ImageSet
from mmicl.models import checkpoint as stored
from mmicl.models import memory, weights
from mmicl.models.backbone import Backbone
from mmicl.models.chat.backbone import Chat
from mmicl.models.chat.layout import exported_layout
from mmicl.models.chat.processor import probe_image
from mmicl.models.config import ModelConfig
from mmicl.models.features import FeatureStore
from mmicl.models.hardware import choose_device, choose_dtype
from mmicl.models.hub import adapter_base, fetch_base
from mmicl.models.loading import LoadedModel, build_model, build_skeleton, load_model
from mmicl.models.lora import merge_lora, peft_config
from mmicl.outputs.owning import check_new_folder, new_folder
from mmicl.outputs.receipts import write_receipt
from mmicl.predictors.loading import known_training_images
from mmicl.release import gguf, portable
from mmicl.release.card import model_card
from mmicl.release.provenance import Provenance, figures_of, find_provenance, public_name
from mmicl.release.ways import ExportedWay

Form = Literal["full", "small", "adapter"]
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.5}
"""On log-probabilities, between the trained model and its export."""


@contextmanager
def export_folder(out: Path) -> Iterator[Path]:
    """A folder that gets its name only once it is whole."""
    with new_folder(out) as folder:
        try:
            yield folder
        except SafetensorError:  # It does not say which file, and transformers chooses the names.
            with writing(out / "*.safetensors"):
                raise


def export(
    source: Path | ModelConfig,
    out: Path,
    form: Form = "full",
    precision: str = "auto",
    results: Sequence[Path] = (),
    *,
    tiling: bool | None = None,
    conversion: gguf.Conversion | None = None,
    way: ExportedWay | None = None,
) -> float:
    """Export a run, or a pretrained model. Returns how far the reloaded model's scores are off."""
    check_new_folder(out)
    trained: stored.CheckpointInfo | stored.ExportInfo | None
    if isinstance(source, Path):
        provenance, base = find_provenance(source, results), None
        trained = provenance.trainings[-1].info
        config = trained.model
    else:
        config, base = source, fetch_base(source.pretrained) if source.pretrained else None
        trained = stored.read_export(base.folder) if base and not base.is_adapted else None
        provenance = Provenance(
            None, [], figures_of(results, trained.fingerprint if trained else "")
        )
    checkpoint = provenance.checkpoint
    if way:
        config = way.model_config(checkpoint)
        provenance.results[:0] = way.figures(trained.fingerprint if trained else "")
    if form != "full" and not checkpoint:
        raise UserError(f"The {form} form is for a training run.")
    if form != "full" and precision == "bf16":
        raise UserError(f"The {form} form keeps its weights in fp32. Leave out --precision.")
    if form != "small" or tiling is not None:
        config = exported_layout(config, tiling)
    if conversion:
        gguf.check(build_skeleton(config))
    origin = checkpoint or (base.folder if base else None)
    images = known_training_images(origin) if origin else ImageSet()
    if precision == "auto":  # Trained weights are saved in fp32, and this loses none of them.
        in_bf16 = base and not base.is_adapted and "bfloat16" in base.read().values()
        precision = "bf16" if in_bf16 else "fp32"
    dtype = choose_dtype(precision, torch.device("cpu"))

    with export_folder(out) as folder:
        model = _loaded(checkpoint, config, dtype)
        listed = {"training_images": stored.write_training_images(folder, images)}
        if checkpoint and form != "full":
            _write_small(checkpoint, folder, {**listed, "model": config})
            if form == "adapter":
                _write_adapter(model, folder)
        else:
            _write_full(model, trained and trained.model_copy(update=listed), folder, dtype)
        portable.drop_local_paths(folder)
        if conversion:
            conversion.write(model.backbone, folder)
        if way:
            sees_as_base = form == "full" and all(".lora_" in name for name in model.own_weights)
            way.write(folder, encodes_as=config.pretrained if sees_as_base else None)
        card = model_card(model.backbone, provenance, form, folder, way)
        write_bytes(folder / "README.md", card.encode())
        del model
        expected = _scores(_loaded(checkpoint, config, dtype), dtype)
        if form == "full":
            reloaded = _scores(_loaded(None, ModelConfig(pretrained=str(folder)), dtype), dtype)
        else:
            reloaded = _scores(_loaded(folder, config, dtype), dtype)
        if not (gap := float((reloaded - expected).abs().max())) <= TOLERANCE[dtype]:
            raise TrainingError(f"The export's scores are off by {gap:.3g}, so it was not kept.")
        written = [*folder.rglob("*.safetensors"), *folder.glob("*.gguf")]
        write_receipt(folder, [str(path.relative_to(folder)) for path in written])
    return gap


def _loaded(checkpoint: Path | None, config: ModelConfig, dtype: torch.dtype) -> LoadedModel:
    """One copy of the model is in memory at a time."""
    memory.give_back()
    read = dtype if config.quantization else None  # 4-bit layers keep the type they were made in.
    model = load_model(checkpoint, read, config) if checkpoint else build_model(config, read)
    memory.convert(model.backbone, dtype)
    memory.give_back()
    return model


def _write_full(
    model: LoadedModel,
    trained: stored.CheckpointInfo | stored.ExportInfo | None,
    folder: Path,
    dtype: torch.dtype,
) -> None:
    merge_lora(model.backbone)
    weights.cast(model.backbone, torch.device("cpu"), dtype).save_stock(folder)
    portable.rewrite_model(folder)
    portable.rewrite_processor(folder, _tokenizer_folder(model.backbone))
    origin = {"pretrained", "assemble", "lora", "quantization", "max_target_tokens"}
    settings = model.backbone.config.model_dump(mode="json", exclude=origin, exclude_defaults=True)
    kept = {"fingerprint", "trained_classes", "made_up_labels", "training_images"}
    facts = trained.model_dump(include=kept) if trained else {}
    record = stored.ExportInfo(
        version=stored.version_for(model.backbone.config), settings=settings, **facts
    )
    write_bytes(folder / stored.EXPORT_INFO, to_json(record.model_dump()))


def _tokenizer_folder(backbone: Backbone) -> Path | None:
    """Where the files of its tokenizer are. A BLIP model's has gained tokens, so it has none."""
    return backbone.tokens.processor.base.folder if isinstance(backbone, Chat) else None


def _write_small(checkpoint: Path, folder: Path, changes: dict[str, Any]) -> None:
    info = stored.read_info(checkpoint).model_copy(update=changes)
    with writing(folder / stored.WEIGHTS):
        shutil.copyfile(checkpoint / stored.WEIGHTS, folder / stored.WEIGHTS)
    record = info.record()
    record["revisions"] = {public_name(name): commit for name, commit in info.revisions.items()}
    for section in (record["model"], record["model"]["assemble"] or {}):
        for key in section.keys() & {"pretrained", "vision", "language"}:
            section[key] = section[key] and public_name(section[key])
    write_bytes(folder / stored.INFO, to_json(record))


def _write_adapter(model: LoadedModel, folder: Path) -> None:
    """The files that `peft.PeftModel.from_pretrained` reads over the stock base."""
    backbone, groups = model.backbone, model.backbone.parameter_groups()
    config, others = backbone.config, model.own_weights.keys() - set(groups["lora"])
    if not config.lora or not config.pretrained or others - set(groups.get("projection", ())):
        raise UserError(
            "An adapter holds LoRA and the projection, over a pretrained base. Use --form small."
        )
    if adapter_base(config.pretrained):
        raise UserError(
            f"This run started from the peft adapter {config.pretrained}, which peft cannot take "
            "as a base. Use --form full or small."
        )
    tensors = {
        name.removeprefix(backbone.stock_prefix).replace(".default.", "."): tensor
        for name, tensor in model.own_weights.items()
    }
    settings = peft_config(
        config.lora, sorted({n.split(".lora_")[0] for n in tensors if ".lora_" in n})
    )
    whole = {name.rsplit(".", 1)[0] for name in tensors if ".lora_" not in name}
    outermost = [name for name in whole if not name.startswith(tuple(f"{n}." for n in whole))]
    settings.modules_to_save = sorted(outermost) or None
    settings.base_model_name_or_path = public_name(config.pretrained)
    settings.save_pretrained(folder)
    backbone.save_processor(folder)
    portable.rewrite_processor(folder, _tokenizer_folder(backbone))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")


@torch.no_grad()
def _scores(model: LoadedModel, dtype: torch.dtype) -> torch.Tensor:
    """From raw text and images to the log-probabilities of some tokens and of a phrase."""
    backbone, device = model.backbone, choose_device()
    features = FeatureStore(backbone.freeze([], device, dtype))
    weights.cast(backbone, device, dtype).eval()
    segments = [*declare(0, "90"), " is a fig. ", *declare(1, "60"), " is a"]
    prompt, tokens = frame(segments, backbone.config.prompt_format), backbone.tokens
    inputs = features.inputs([prompt], tokens, lambda width: probe_image(int(width), 70))
    answers = [[token] for token in range(100, 164)] + [tokens.target_ids("red fig")]
    return torch.as_tensor(backbone(inputs, [answers]).cpu())
