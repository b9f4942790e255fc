"""Modules that have moved still import by their earlier names."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "mmicl.episode": "mmicl.episodes.records",
    "mmicl.fewshot": "mmicl.episodes.fewshot",
    "mmicl.files": "mmicl.io.files",
    "mmicl.formats": "mmicl.episodes.formats",
    "mmicl.jsonfiles": "mmicl.io.jsonfiles",
    "mmicl.layouts.pictures": "mmicl.layouts.images",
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
    "mmicl_eval.arms": "mmicl_eval.reports.arms",
    "mmicl_eval.plots": "mmicl_eval.reports.plots",
    "mmicl_eval.tabulating": "mmicl_eval.reports.tabulating",
}


class Forwarder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
