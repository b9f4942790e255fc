"""Answering beside llama-server and a stock transformers loop, with the same tiles and threads.

python scripts/benchmarks/answering.py RECEIPTS --llama PROGRAM --gguf MODEL MMPROJ [KEY=VALUE ...]

RECEIPTS has train.jsonl and test.jsonl, whose answers are objects. The GGUF files must be those of
--model, and KEY=VALUE changes its settings. Every side is given the same image files, stretched
over their tiles beforehand, and the same index for retrieval.

`predict` times the whole command with two retrieved examples, start-up included and from a cold
cache; llama-server's own start is not timed. With --seen, our side runs once more, having seen its
examples before, as it has after `adapt` or an earlier `predict`. `story` and `json` time one reply
at a time over HTTP, less the time of its first token; `json` sums over the first --replies queries.
The peers keep next to nothing from one query to the next, so --peer-queries may spare them some.

llama-server is fastest with its default attention, and with the image encoder at 16 bits. Its own
drafts (--llama-args="--spec-type ngram-simple") speed up copied text, and slow the story.
conda-forge's llama.cpp is built without AVX. Its images are far faster with
MTMD_BACKEND_DEVICE=BLAS and --llama-args="-fa off"; the story is faster with "-fa on".
"""

import argparse
import json
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from measuring import MMICL, THREADS, describe_machine, image_part, measure, post, serving, show
from PIL import Image

PARTS = ("story", "json", "predict")
SHOTS, SLOTS, SLOT_TOKENS, MOST_TOKENS = 2, 4, 4096, 256
ENCODER = "facebook/dinov2-small"
"""Every side retrieves by it. By default, ours would by the model's own features."""
STORY = "Write a long story about a fox who learns to cook."
Row = dict[str, Any]


class Comparison:
    def __init__(self, given: argparse.Namespace, work: Path) -> None:
        self.given, self.work = given, work
        self.layout = self._layout()
        self.examples = self._copy("train.jsonl", given.examples)
        self.queries = self._copy("test.jsonl", given.queries)

    def _layout(self) -> Any:
        import mmicl
        from mmicl.api.arguments import gather
        from mmicl.release.gguf import layout_of

        changes = gather(self.given.settings, {}).get("model", {})
        model: Any = mmicl.load(self.given.model, **changes)
        return layout_of(model.backbone)

    def _copy(self, name: str, count: int | None) -> list[Row]:
        lines = (self.given.data / name).read_text().splitlines()[:count]
        rows = [json.loads(line) for line in lines]
        for number, row in enumerate(rows):
            image = Image.open(self.given.data / row["image"]).convert("RGB")
            row["image"] = str(self.work / f"{Path(name).stem}{number}.png")
            self.layout.resized(image).save(row["image"], compress_level=1)
        (self.work / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def retrieved(self) -> list[list[Row]]:
        """Each query's examples, nearest last. This leaves all embeddings in the cache."""
        from mmicl.io.images.bank import ImageBank
        from mmicl.models.embedding import Embedder

        bank, encoder = ImageBank(), Embedder(ENCODER)
        examples, queries = (
            encoder.images([bank.add(Path(row["image"])) for row in rows], bank).astype(float)
            for rows in (self.examples, self.queries)
        )
        nearest = (queries @ examples.T).argsort()[:, -SHOTS:]
        return [[self.examples[number] for number in row] for row in nearest]

    def llama(self, slots: int) -> AbstractContextManager[str]:
        model, projector = self.given.gguf
        words = [self.given.llama, "-m", model, "--mmproj", projector, *self.layout.flags]
        words += ["-t", THREADS, "-np", slots, "-c", slots * SLOT_TOKENS]
        return serving([*words, "--no-warmup", *shlex.split(self.given.llama_args)])

    def _requests(self, part: str) -> list[Row]:
        from mmicl.episodes.schemas import schema_of

        if part == "story":
            return [{"messages": [{"role": "user", "content": STORY}]}]
        schema, requests = schema_of([json.dumps(row["answer"]) for row in self.examples]), []
        held_to = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        for examples, query in zip(self.retrieved(), self.queries, strict=True):
            turns = []
            for row in [*examples, query]:
                turns.append({"role": "user", "content": [image_part(Path(row["image"]))]})
                turns.append({"role": "assistant", "content": json.dumps(row["answer"])})
            requests.append({"messages": turns[:-1], "response_format": held_to})
        return requests[: self.given.replies]

    def replies(self, parts: Sequence[str]) -> None:
        requests = {part: self._requests(part) for part in parts}
        ours = [MMICL, "serve", "--model", self.given.model, *self.given.settings]
        servers = {f"mmicl, {p}": serving([*ours, f"precision={p}"]) for p in self.given.precision}
        for name, server in (servers | {"llama-server": self.llama(1)}).items():
            with server as url:
                for part in parts:
                    runs = [time_reply(url, each, self.given.repeats) for each in requests[part]]
                    tokens, seconds = map(sum, zip(*runs, strict=True))
                    each = " ".join(f"{count / taken:.0f}" for count, taken in runs)
                    speed = f"{tokens / seconds:>8.1f} tokens/s"
                    print(f"{part:<8}{name:<16}{speed}  ({tokens} tokens; {each})", flush=True)

    def predict(self) -> None:
        self.retrieved()
        own = ["--model", self.given.model, *self.given.settings]
        sides = {}
        for precision in self.given.precision:
            words = *own, f"precision={precision}"
            sides[f"mmicl, {precision}"] = self._predict(self.queries, *words)
            if self.given.seen:
                sides[f"mmicl, {precision}, seen"] = self._predict(self.queries, *words, seen=True)
        few = self.queries[: self.given.peer_queries]
        with self.llama(SLOTS) as url:
            patient = f"model.concurrency={SLOTS}", "model.timeout=86400"
            sides["llama-server"] = self._predict(few, "--model", url, *patient)
        stock = ["--model", self.given.stock or self.given.model, *self.given.settings]
        sides["stock loop"] = self._predict(few, *stock, "model.family=stock")
        show(f"predict, with {SHOTS} retrieved examples", sides, 1, "images")
        for name, figures in sides.items():
            print(f"{name}: {figures['right']} fields are right.")

    def _predict(self, queries: Sequence[Row], *words: str, seen: bool = False) -> dict[str, Any]:
        """Its seconds are those of one image."""
        from mmicl.io.files import cache_root

        with tempfile.TemporaryDirectory() as folder:
            cache, out = Path(folder, "cache"), Path(folder, "answers.jsonl")
            shutil.copytree(cache_root() / "embeddings", cache / "embeddings")
            if seen:
                command = [MMICL, "predict", *(row["image"] for row in self.examples), *words]
                command += ["question=?", "max_new_tokens=1", "--out", Path(folder, "seen.jsonl")]
                measure(command, MMICL_CACHE=str(cache))
            command = [MMICL, "predict", *(row["image"] for row in queries), *words]
            command += ["--examples", self.work / "train.jsonl", "--shots", SHOTS, "--out", out]
            command += ["selection.method=rices", f"selection.image_encoder={ENCODER}"]
            figures = measure([*command, f"max_new_tokens={MOST_TOKENS}"], MMICL_CACHE=str(cache))
            answers = [json.loads(line)["prediction"] for line in out.read_text().splitlines()]
        right = sum(
            isinstance(answer, dict) and answer.get(key) == truth
            for answer, query in zip(answers, queries, strict=True)
            for key, truth in query["answer"].items()
        )
        fields = sum(len(query["answer"]) for query in queries)
        return figures | {
            "right": f"{right} of {fields}",
            "seconds": figures["seconds"] / len(queries),
        }


def time_reply(url: str, request: Row, repeats: int) -> tuple[int, float]:
    """The tokens after the first, and their seconds at best. The server has seen the images."""

    def timed(body: Row) -> tuple[float, Row]:
        began = time.perf_counter()
        usage = post(f"{url}/chat/completions", json=body)["usage"]
        return time.perf_counter() - began, usage

    start = {"temperature": 0, "messages": request["messages"], "max_tokens": 1}
    whole = start | request | {"max_tokens": MOST_TOKENS}
    timed(start | {"max_tokens": 4})
    first = min(timed(start)[0] for _ in range(repeats))
    seconds, usage = min((timed(whole) for _ in range(repeats)), key=lambda run: run[0])
    return usage["completion_tokens"] - 1, seconds - first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", default="smolvlm", help="A run, an export or a hub model.")
    parser.add_argument("--stock", help="Where the model is a run: its full export.")
    parser.add_argument("--llama", required=True, help="The program llama-server.")
    parser.add_argument("--gguf", nargs=2, required=True, metavar=("MODEL", "MMPROJ"))
    parser.add_argument("--llama-args", default="", help="More of its flags.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--precision", nargs="+", default=["int8", "auto"], help="Ours.")
    parser.add_argument("--queries", type=int, help="Default: all.")
    parser.add_argument("--peer-queries", type=int, help="Default: all of --queries.")
    parser.add_argument("--examples", type=int, help="Default: all.")
    parser.add_argument("--seen", action="store_true", help="Also with known examples.")
    parser.add_argument("--replies", type=int, default=8, help="The queries of `json`.")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_intermixed_args()
    os.environ["OMP_NUM_THREADS"] = str(THREADS)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        comparison = Comparison(given, Path(name))
        if timed_replies := [part for part in given.only if part != "predict"]:
            comparison.replies(timed_replies)
        if "predict" in given.only:
            comparison.predict()
