"""Generating images with exact answers: scenes, tasks, rule tasks and documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmicl.api.arguments import PathLike, as_text, gather, workflow
from mmicl.api.shared.results import Stored
from mmicl.io.config import validate
from mmicl_data.generators.documents.writing import DocumentsConfig, write_documents
from mmicl_data.generators.rules.writing import RulesConfig, write_rules
from mmicl_data.generators.scenes import ScenesConfig, write_scenes
from mmicl_data.generators.writing import TasksConfig, write_tasks


@dataclass(frozen=True)
class Generated(Stored):
    path: Path

    def __str__(self) -> str:
        return f"Generated {self.path}."


@workflow
def scenes(out: PathLike, *, overrides: Sequence[str] = (), **settings: Any) -> Generated:
    """Generate class folders of simple scenes, as `mmicl scenes` does."""
    folder = Path(as_text("out", out))
    write_scenes(validate(ScenesConfig, gather(overrides, settings)), folder)
    return Generated(folder)


@workflow
def tasks(
    data: PathLike, out: PathLike, *, overrides: Sequence[str] = (), **settings: Any
) -> Generated:
    """Generate questions on references, relations and rules, as `mmicl tasks` does.

    `data` holds the folders that the settings name.
    """
    root, folder = Path(as_text("data", data)), Path(as_text("out", out))
    write_tasks(validate(TasksConfig, gather(overrides, settings)), root, folder)
    return Generated(folder)


@workflow
def rules(out: PathLike, *, overrides: Sequence[str] = (), **settings: Any) -> Generated:
    """Generate tasks whose rule only the demonstrations reveal, as `mmicl rules` does."""
    folder = Path(as_text("out", out))
    write_rules(validate(RulesConfig, gather(overrides, settings)), folder)
    return Generated(folder)


@workflow
def documents(out: PathLike, *, overrides: Sequence[str] = (), **settings: Any) -> Generated:
    """Generate documents to read as the demonstrations do, as `mmicl documents` does."""
    folder = Path(as_text("out", out))
    write_documents(validate(DocumentsConfig, gather(overrides, settings)), folder)
    return Generated(folder)
