"""The commands that describe this machine and the settings."""

import json
import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, get_args, get_origin

from mmicl.cli.options import Json
from mmicl.io.config import Section

_EXTRAS = {
    "qlora": ("bitsandbytes", "QLoRA"),
    "ray": ("ray", "executor=ray"),
    "faiss": ("faiss", "retrieval from 50,000 rows or more"),
    "cvxpy": ("cvxpy", "the reference PID solver"),
    "s3": ("s3fs", "s3:// addresses"),
    "serve": ("uvicorn", "mmicl serve"),
    "wandb": ("wandb", "log_to=wandb"),
}
_QUICKSTART_GB = 6


def _checks() -> Iterator[tuple[bool, str]]:
    import psutil
    import torch

    from mmicl.io.files import cache_root
    from mmicl.models.hardware import choose_device, has_native_bf16

    count = torch.cuda.device_count()
    gpus = (
        f"{count} × {torch.cuda.get_device_name()}" if count else "a GPU: only small models train"
    )
    if not count and shutil.which("nvidia-smi") and not torch.version.cuda:
        gpus = "a CUDA build of torch: there is an NVIDIA driver, but this torch is for CPUs"
    yield bool(count), gpus
    bf16 = has_native_bf16(choose_device())
    yield bf16, "bf16 in hardware" + ": training uses fp32" * (not bf16)
    memory = psutil.virtual_memory().total / 1e9
    yield (
        memory >= _QUICKSTART_GB,
        f"memory: {memory:.0f} GB, where the quickstart wants {_QUICKSTART_GB}",
    )
    folder = next(
        path for path in (cache_root(), *cache_root().absolute().parents) if path.exists()
    )
    free = shutil.disk_usage(folder).free / 1e9
    usable = free >= _QUICKSTART_GB and os.access(folder, os.W_OK)
    yield (
        usable,
        f"a writable cache with room: {cache_root()} has {free:.0f} GB (MMICL_CACHE moves it)",
    )
    yield bool(shutil.which("c++")), "a C++ compiler, for compile=true on a CPU"
    for extra, (module, purpose) in _EXTRAS.items():
        yield bool(find_spec(module)), f"the extra [{extra}], for {purpose}"


def doctor(as_json: Json = False) -> None:
    """Say what this machine has, and what it lacks."""
    checks = list(_checks())
    lines = (f"{'has  ' if ok else 'LACKS'} {text}" for ok, text in checks)
    print(json.dumps([{"ok": ok, "what": t} for ok, t in checks]) if as_json else "\n".join(lines))


def _sections(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections(inner)


def _description(section: type[Section], name: str) -> str:
    """A section that only changes a setting's default keeps its parent's description."""
    fields = (getattr(parent, "model_fields", {}).get(name) for parent in section.__mro__)
    return next((field.description for field in fields if field and field.description), "")


def _rows(
    section: type[Section], prefix: str = "", known: type[Section] = Section
) -> Iterator[str]:
    for name, field in section.model_fields.items():
        inherited = known.model_fields.get(name)
        if inherited is not None and inherited.default == field.default:
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            if not getattr(field.annotation, "__abstractmethods__", None):
                yield from _rows(field.annotation, f"{prefix}{name}.")
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        words = [f"`{word}`" for word in get_args(field.annotation) if isinstance(word, str)]
        meaning = [f"{', '.join(words)}." if words else "", *_description(section, name).split()]
        yield f"| `{prefix}{name}` | {default} | {' '.join(meaning).strip()} |"
        for inner in (
            list(_sections(field.annotation))[:1] if name not in ("sources", "exclude") else ()
        ):
            by_name = "NAME." * (get_origin(field.annotation) is dict)
            yield from _rows(inner, f"{prefix}{name}.{by_name}")


def reference() -> str:
    from mmicl.api.classify import Classifying
    from mmicl.cli.prompts import Shown
    from mmicl.layouts import BUILT_IN as LAYOUTS
    from mmicl.layouts import Layout
    from mmicl.predictors.endpoint import EndpointConfig
    from mmicl.predictors.loading import Trust
    from mmicl.recipes.base import Recipe
    from mmicl.recipes.kinds import KINDS
    from mmicl.training.config import TrainConfig
    from mmicl_data.build.config import DataConfig, SourceConfig
    from mmicl_data.generators.rules.writing import RulesConfig
    from mmicl_data.generators.scenes import ScenesConfig
    from mmicl_data.generators.writing import TasksConfig
    from mmicl_eval.benchmarks import BUILT_IN, Benchmark, Published

    def own(kinds: dict[str, Any], base: Any) -> list[str]:
        """Each setting once, with the kinds that have it."""
        having: dict[str, list[str]] = {}
        for name, kind in kinds.items():
            for row in _rows(kind, known=base):
                having.setdefault(row, []).append(name)
        return [f"{row[:-1]}({', '.join(names)}) |" for row, names in having.items()]

    tables = {
        "mmicl run": [*_rows(Recipe)],
        **{f"A recipe with `kind: {n}`": [*_rows(k, known=Recipe)] for n, k in KINDS.items()},
        "mmicl build": [*_rows(DataConfig)],
        "Each source": [*_rows(SourceConfig), *_rows(Layout)],
        "Some layouts": own(LAYOUTS, Layout),
        "mmicl inspect --model": [*_rows(Shown)],
        "mmicl train": [*_rows(TrainConfig)],
        "mmicl eval, score and audit": [*_rows(Benchmark)],
        "Benchmarks other than fewshot, vl_icl, true_micl, smmile and many_icl": [
            *_rows(Published, known=Benchmark)
        ],
        "Some benchmarks": own(BUILT_IN, Published),
        "Evaluating a Hugging Face model": [*_rows(Trust, "model.")],
        "An endpoint": [*_rows(EndpointConfig, "model.")],
        "mmicl classify and serve": [*_rows(Classifying)],
        "mmicl scenes": [*_rows(ScenesConfig)],
        "mmicl tasks": [*_rows(TasksConfig)],
        "mmicl rules": [*_rows(RulesConfig)],
    }
    lines = [
        "# Settings",
        "",
        "Give any as `key=value`. Recipes, builds, training and suites also take them in a YAML "
        "file. `mmicl settings` writes this page.",
    ]
    for title, rows in tables.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines)


def settings() -> None:
    """Print every setting, with its default and meaning."""
    print(reference())
