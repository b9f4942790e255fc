"""The command that shows and prunes the feature cache."""

import json
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from mmicl.cli.options import Json
from mmicl.io.errors import UserError, note
from mmicl.io.feature_cache import FeatureCache

_DAY = 86400
_MOST = 1e9


def cache(
    max_gb: Annotated[
        float | None, typer.Option(help="Set the budget, and prune down to it.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Prune down to the budget, the longest unused first.")
    ] = False,
    unused_days: Annotated[
        float | None, typer.Option(help="Delete what was not used for so long. 0 deletes all.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="[default: features under MMICL_CACHE]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the cached image features, or prune them."""
    for name, value in (("--max-gb", max_gb), ("--unused-days", unused_days)):
        if not 0 <= (value or 0) <= _MOST:
            raise UserError(f"{name} must be between 0 and {_MOST:,.0f}, got {value}.")
    features = FeatureCache(folder)
    if max_gb is not None:
        features.set_budget(max_gb * 1e9)
    if prune or max_gb is not None or unused_days is not None:
        since = 0 if unused_days is None else time.time() - unused_days * _DAY
        note(f"Freed {features.prune(features.budget, since) / 1e9:.3f} GB.")
    contents = _contents(features)
    print(json.dumps(contents, indent=2) if as_json else _table(contents))


def _contents(features: FeatureCache) -> dict[str, Any]:
    groups: dict[str, tuple[int, int, float]] = {}
    for entry in features.entries():
        count, size, used = groups.get(entry.group, (0, 0, 0))
        groups[entry.group] = count + 1, size + entry.size, max(used, entry.last_used)
    titles = features.ledger().titles
    encoders = [
        {
            "encoder": titles.get(group) or group,
            "images": count,
            "bytes": size,
            "last_used": datetime.fromtimestamp(used).isoformat(" ", "minutes"),
        }
        for group, (count, size, used) in sorted(groups.items(), key=lambda item: -item[1][1])
    ]
    total = sum(size for _, size, _ in groups.values())
    where = {"folder": str(features.folder), "budget": features.budget}
    return where | {"bytes": total, "encoders": encoders}


def _table(contents: dict[str, Any]) -> str:
    used, budget = contents["bytes"] / 1e9, contents["budget"] / 1e9
    lines = [f"{contents['folder']}: {used:.3f} of {budget:g} GB"]
    if contents["encoders"]:
        lines.append(f"{'GB':>9}{'Images':>11}  {'Last used':<18}Encoder")
    lines += [
        f"{row['bytes'] / 1e9:>9.3f}{row['images']:>11,}  {row['last_used']:<18}{row['encoder']}"
        for row in contents["encoders"]
    ]
    return "\n".join(lines)
