"""Every row that is not used is counted and listed with its reason, or stops the build."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from mmicl.layouts import Layout
from mmicl.layouts.rows import at_place, refusal
from mmicl_data.build.spool import Spool


class Drops:
    def __init__(self, layouts: Mapping[str, Layout], *, skip: bool) -> None:
        self._layouts, self._skip = layouts, skip
        self.spool = Spool()
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.first_fault = ""

    def add(self, source: str, where: str, cause: str, reason: str, *, fault: bool = True) -> None:
        """`cause` is the kind of reason, which the data card counts."""
        message = at_place(where, reason)
        if fault and not self._skip:
            raise refusal(message)
        self.first_fault = self.first_fault or message
        self.counts[source][cause] += 1
        layout = self._layouts[source]
        # A data set is passed on to others, so it names no folder of this machine.
        for folder in (layout.image_folder, layout.folder, layout.folder.parent):
            if folder.is_absolute() and folder != Path(folder.anchor):
                where, reason = (text.replace(f"{folder}/", "") for text in (where, reason))
        self.spool.append_json({"source": source, "row": where, "cause": cause, "reason": reason})

    def __iter__(self) -> Iterator[dict[str, str]]:
        return map(json.loads, self.spool)
