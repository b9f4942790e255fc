"""Choosing `model.tiling` where the user has not: for answering, for training and for an export.

Other engines take one fixed setting for all images, and know nothing like `auto`.
"""

from collections.abc import Iterable
from statistics import median_low

from mmicl.io.errors import UserError, note
from mmicl.models.chat.families import family_of
from mmicl.models.chat.processor import FEWEST_ALONG, Processor
from mmicl.models.checkpoint import read_export
from mmicl.models.config import ModelConfig
from mmicl.models.hub import SETTINGS, Base, fetch_folder

_THINNEST = (4096, 1)
"""An image that is cut into tiles if the budget has room for any."""
_FEW, _MOST = 0.05, 0.5
"""Shares of a data set's images that are tall or wide."""


def answering_layout(config: ModelConfig) -> ModelConfig:
    """An untuned model's settings, with tiles that follow each image's shape if it has tiles."""
    return config.unless_given(tiling="auto") if _open_base(config) else config


def fitted_layout(config: ModelConfig, sizes: Iterable[tuple[int, int]]) -> ModelConfig:
    """Settings to train with on images of these widths and heights: fixed ones, where they fit."""
    if not (base := _open_base(config)):
        return config
    family = family_of(base.read()["model_type"], None)
    if config.tiling is None:
        config = _fit_tiling(Processor(base, config.with_defaults(tiling="auto")), config, sizes)
    if family.blank_line and config.tiling is not True:
        config = config.with_defaults(blank_line=True)
    return config


def _fit_tiling(
    processor: Processor, config: ModelConfig, sizes: Iterable[tuple[int, int]]
) -> ModelConfig:
    counts = [processor.tiles_along(size) for size in sizes]
    tiled = [along for along in counts if along > 1]
    if len(tiled) <= _FEW * len(counts):
        return config.with_defaults(tiling=False)
    share = f"{len(tiled) / len(counts):.0%} of the images are tall or wide"
    if len(tiled) < _MOST * len(counts):
        note(f"{share}, and only those are cut into tiles: model.tiling=auto.")
        return config.with_defaults(tiling="auto")
    settings = processor.tiled_settings(median_low(tiled))
    note(f"{share}, so all are cut: model.tiling=true model.max_pixels={settings['max_pixels']}.")
    return config.model_copy(update=settings)


def exported_layout(config: ModelConfig, tiling: bool | None) -> ModelConfig:
    """Settings that other engines can follow. `tiling` is the user's choice between two taught."""
    base = _base_with_tiles(config) if config.tiling == "auto" else None
    processor = Processor(base, config) if base else None
    if not processor or processor.tiles_along(_THINNEST) == 1:
        if tiling is not None:
            raise UserError(
                "--tiling and --no-tiling are for a model with model.tiling=auto, and this one "
                "has a single layout. Leave it out."
            )
        return config.model_copy(update={"tiling": False}) if processor else config
    if tiling is None:
        raise UserError(
            "This model cuts only tall and wide images into tiles (model.tiling=auto), and other "
            "engines lay out all images alike. Give --tiling for an export that reads documents, "
            "or --no-tiling for one that reads photographs. --form small keeps both, for mmicl."
        )
    if not tiling:
        return config.model_copy(update={"tiling": False})
    along = min(FEWEST_ALONG, processor.tiles_along(_THINNEST))
    return config.model_copy(update=processor.tiled_settings(along))


def _open_base(config: ModelConfig) -> Base | None:
    """The files of a model whose layout neither an export nor other settings have decided."""
    if config.format == "mic" or config.changed("image_size processor"):
        return None
    base = _base_with_tiles(config)
    return base if base and not read_export(base.folder) else None


def _base_with_tiles(config: ModelConfig) -> Base | None:
    if not config.pretrained:
        return None
    base = Base(fetch_folder(config.pretrained, patterns=SETTINGS), "")
    return base if family_of(str(base.read().get("model_type")), None).has_tiles else None
