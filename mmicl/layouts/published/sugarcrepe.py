"""SugarCrepe: COCO images, each with its caption and a slightly changed one that is false."""

import random
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from mmicl.io.config import as_list, suggest
from mmicl.io.errors import UserError
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout, Rows
from mmicl.layouts.rows import Row, convert

KINDS = (
    *("replace_obj", "replace_att", "replace_rel"),
    *("swap_obj", "swap_att"),
    *("add_obj", "add_att"),
)


def captions_of(record: Any) -> list[str]:
    """The true caption and the false one, each on one line."""
    return [" ".join(text_of(record[key]).split()) for key in ("caption", "negative_caption")]


class SugarCrepe(Layout):
    """`data/{kind}.json` and COCO's `val2017/`. A row's options are its two captions."""

    licence: ClassVar[str] = "MIT; the images keep COCO's terms"
    kinds: Annotated[list[str], BeforeValidator(as_list)] = []
    """Read only these kinds of change, such as `swap_obj`. Default: all seven."""

    def read(self) -> Rows:
        for path in self._files():
            yield from convert(
                self.opener.keyed_records(path), partial(self._rows, path.name.split(".")[0])
            )

    def _files(self) -> list[Path]:
        if Path(self.path).is_file():
            return [Path(self.path)]
        for kind in sorted({*self.kinds} - {*KINDS}):
            raise UserError(f"SugarCrepe has no kind '{kind}'. {suggest(kind, KINDS)}")
        folder = self.files(*(f"{at}{kind}.json" for at in ("data/", "") for kind in KINDS))[
            0
        ].parent
        paths = [folder / f"{kind}.json" for kind in KINDS if kind in (self.kinds or KINDS)]
        if missing := [path.name for path in paths if not path.is_file()]:
            present = ",".join(k for k in KINDS if (folder / f"{k}.json").is_file())
            raise UserError(
                f"{folder} has no {', '.join(missing)}. Download it, or ask for the rest with "
                f"categories={present} (in a build, kinds=…)."
            )
        return paths

    def _rows(self, kind: str, where: str, entry: tuple[str, Any]) -> list[Row]:
        name, record = f"{kind}-{entry[0]}", entry[1]
        captions, file = captions_of(record), text_of(record["filename"])
        if not all(captions):
            raise UserError("one of its captions is empty")
        row = Row(
            where,
            id=name,
            task="multiple_choice",
            pictures=(self.picture(f"val2017/{file}", f"data/coco/images/val2017/{file}", file),),
            answers=(captions[0],),
            question="Which caption describes the image?",
            options=tuple(random.Random(name).sample(captions, 2)),
            category=kind,
            split="test",
        )
        return [row]
