"""Showing and pruning the cache of image features."""

import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from mmicl.api.arguments import PathLike, as_flag, as_number, as_text, workflow
from mmicl.api.shared.results import Result
from mmicl.io.errors import UserError, note
from mmicl.io.feature_cache import FeatureCache

_DAY = 86400
_MOST = 1e9


@dataclass(frozen=True)
class CacheContents(Result):
    folder: Path
    budget: float
    """In bytes."""
    encoders: list[dict[str, Any]]
    """Each `encoder`, with its `images`, `bytes` and `last_used`. The largest is first."""

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(row["bytes"] for row in self.encoders)

    def to_dict(self) -> dict[str, Any]:
        where = {"folder": str(self.folder), "budget": self.budget}
        return where | {"bytes": self.size, "encoders": self.encoders}

    def __str__(self) -> str:
        lines = [f"{self.folder}: {self.size / 1e9:.3f} of {self.budget / 1e9:g} GB"]
        if self.encoders:
            lines.append(f"{'GB':>9}{'Images':>11}  {'Last used':<18}Encoder")
        for row in self.encoders:
            amounts = f"{row['bytes'] / 1e9:>9.3f}{row['images']:>11,}"
            lines.append(f"{amounts}  {row['last_used']:<18}{row['encoder']}")
        return "\n".join(lines)


@workflow
def cache(
    *,
    max_gb: float | None = None,
    prune: bool = False,
    unused_days: float | None = None,
    folder: PathLike | None = None,
) -> CacheContents:
    """Show the cached image features, or prune them, as `mmicl cache` does.

    `max_gb` sets the budget, and `prune` deletes down to it. `unused_days` deletes what is older.
    """
    max_gb, unused_days = as_number("max_gb", max_gb), as_number("unused_days", unused_days)
    for name, value in (("--max-gb", max_gb), ("--unused-days", unused_days)):
        if not 0 <= (value or 0) <= _MOST:
            raise UserError(f"{name} must be between 0 and {_MOST:,.0f}, got {value}.")
    path = None if folder is None else Path(as_text("folder", folder))
    if path and not path.is_dir():
        raise UserError(f"{path} is not a folder.")
    prunes = as_flag("prune", prune) or max_gb is not None or unused_days is not None
    features = FeatureCache(path)
    if max_gb is not None:
        features.set_budget(max_gb * 1e9)
    if prunes:
        since = 0 if unused_days is None else time.time() - unused_days * _DAY
        note(f"Freed {features.prune(features.budget, since) / 1e9:.3f} GB.")
    return CacheContents(features.folder, features.budget, _encoders(features))


def _encoders(features: FeatureCache) -> list[dict[str, Any]]:
    images, sizes, last_used = Counter[str](), Counter[str](), dict[str, float]()
    for entry in features.entries():
        images[entry.group] += 1
        sizes[entry.group] += entry.size
        last_used[entry.group] = max(last_used.get(entry.group, 0), entry.last_used)
    titles = features.ledger().titles
    return [
        {
            "encoder": titles.get(group) or group,
            "images": images[group],
            "bytes": size,
            "last_used": datetime.fromtimestamp(last_used[group]).isoformat(" ", "minutes"),
        }
        for group, size in sizes.most_common()
    ]
