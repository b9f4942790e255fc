"""Modules and names that have moved are still found by their earlier names."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

MOVED = {
    "mmicl.episode": "mmicl.episodes.records",
    "mmicl.fewshot": "mmicl.episodes.fewshot",
    "mmicl.files": "mmicl.io.files",
    "mmicl.formats": "mmicl.episodes.formats",
    "mmicl.jsonfiles": "mmicl.io.jsonfiles",
    "mmicl.layouts.images": "mmicl.io.bank",
    "mmicl.layouts.pictures": "mmicl.io.bank",
    "mmicl.ledger": "mmicl.io.ledger",
    "mmicl.media": "mmicl.io.images",
    "mmicl.models.assemble": "mmicl.models.blip.assemble",
    "mmicl.models.blip2": "mmicl.models.blip.blip2",
    "mmicl.models.instructblip": "mmicl.models.blip.instructblip",
    "mmicl.pages": "mmicl.io.pages",
    "mmicl.predict": "mmicl.predictors.base",
    "mmicl.processes": "mmicl.io.processes",
    "mmicl.progress": "mmicl.io.progress",
    "mmicl.prompt": "mmicl.episodes.prompt",
    "mmicl.results": "mmicl.io.results",
    "mmicl.selection": "mmicl.episodes.selection",
    "mmicl.tables": "mmicl.io.tables",
    "mmicl.templates": "mmicl.episodes.templates",
    "mmicl.text": "mmicl.io.text",
    "mmicl_data.drawing": "mmicl_data.tasks.drawing",
    "mmicl_data.mic_export": "mmicl_data.exports.mic",
    "mmicl_data.pictures": "mmicl_data.images",
    "mmicl_data.scenes": "mmicl_data.tasks.scenes",
    "mmicl_eval.arms": "mmicl_eval.comparisons.arms",
    "mmicl_eval.comparing": "mmicl_eval.comparisons.comparing",
    "mmicl_eval.pairing": "mmicl_eval.comparisons.pairing",
    "mmicl_eval.plots": "mmicl_eval.reports.plots",
    "mmicl_eval.tabulating": "mmicl_eval.comparisons.tabulating",
}
_NAMES = {
    "mmicl.io.bank": {
        "PictureBank": "mmicl.io.bank:ImageBank",
        "PictureReader": "mmicl.io.bank:ImageReader",
    },
    "mmicl.io.images": {"ImageBank": "mmicl.io.bank:ImageBank"},
    "mmicl.layouts.rows": {
        "DEFAULT_FRAMES": "mmicl.io.sources:DEFAULT_FRAMES",
        "Picture": "mmicl.io.sources:ImageSource",
        "find_file": "mmicl.io.paths:find_file",
        "one_form": "mmicl.io.text:one_form",
        "text_of": "mmicl.io.text:text_of",
    },
}


def keep_earlier_names(module: str) -> None:
    """Let a module answer to the names that it once had."""

    def find(name: str) -> object:
        if name not in _NAMES[module]:
            raise AttributeError(f"module '{module}' has no attribute '{name}'", name=name)
        return resolve_name(_NAMES[module][name])

    vars(sys.modules[module])["__getattr__"] = find


class Forwarder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
