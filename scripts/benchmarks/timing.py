"""Every feature through the command, Python and HTTP, at two sizes ten times apart.

python scripts/benchmarks/timing.py [--model smolvlm] [--size 2] [--only PART ...]

Each figure is of a new process, from its start to its end, with a cold cache unless --cache names
one. The data is generated. A part's size counts its images, questions, steps or requests, times a
factor where those are cheap. What a part needs, such as a run to export, is made first, untimed.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from measuring import MMICL, describe_machine, image_part, measure, post, serving

from mmicl.io.config import preset_names

INTERFACES = ("command", "python", "http")
CLASSES, CLIENTS = 2, 4
_IN_PYTHON = (
    "import json, sys, mmicl; name, *words = json.loads(sys.argv[1]); "
    "getattr(mmicl, name)(*words[0], **words[1])"
)


@dataclass(frozen=True)
class Call:
    """A command, which is also a Python call."""

    name: str
    arguments: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def command(self) -> list[Any]:
        words = [MMICL, {"evaluate": "eval"}.get(self.name, self.name).replace("_", "-")]
        for name, value in self.options.items():
            words += [f"--{name.replace('_', '-')}", value]
        return [*words, *self.arguments, *(f"{key}={v}" for key, v in self.settings.items())]

    def python(self) -> list[Any]:
        call = [self.name, self.arguments, self.options | self.settings]
        return [sys.executable, "-c", _IN_PYTHON, json.dumps(call, default=str)]


class Parts:
    """A method for each of `PARTS` makes its call, from its size and a path for its output."""

    def __init__(self, model: str, precision: str, work: Path, servers: ExitStack) -> None:
        self.model, self.loading, self._work = model, {"precision": precision}, work
        self._trained = {"model" if model in preset_names("model") else "model.pretrained": model}
        self.made, self._servers = cache(self._make), servers

    def _make(self, part: str, size: int) -> Path:
        """The output of a part, for another to use."""
        out = self._work / f"{part}-{size}"
        measure(getattr(self, part)(size, out).command(), MMICL_CACHE=str(self._work / "cache"))
        return out

    def images(self, size: int) -> list[Path]:
        return sorted(self.made("_few_scenes", size).glob("*/*"))[:size]

    def _few_scenes(self, size: int, out: Path) -> Call:
        return Call("scenes", [], {"out": out}, {"classes": CLASSES, "pictures": size + 2})

    def _table(self, size: int) -> Path:
        """Images whose answers are objects."""
        rows = [
            {"image": str(path), "answer": {"kind": path.parent.name, "file": path.stem}}
            for path in self.images(size)
        ]
        path = self._work / f"table-{size}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def examples(self) -> Path:
        return self.made("_example_scenes", 1)

    def _example_scenes(self, _size: int, out: Path) -> Call:
        return Call("scenes", [], {"out": out}, {"classes": CLASSES, "pictures": 2, "seed": 1})

    def scenes(self, size: int, out: Path) -> Call:
        return Call("scenes", [], {"out": out}, {"classes": 20, "pictures": 5 * size})

    def documents(self, size: int, out: Path) -> Call:
        counts = {"train": 100 * size, "images": 12 * size, "held_out": 3, "held_out_images": 12}
        return Call("documents", [], {"out": out}, counts)

    def rules(self, size: int, out: Path) -> Call:
        return Call("rules", [], {"out": out}, {"train": 400 * size, "held_out": 4 * size})

    def build(self, size: int, out: Path) -> Call:
        return Call("build", [self.made("scenes", size)], {"out": out}, {"ways": 2, "shots": 1})

    def inspect(self, size: int, out: Path) -> Call:
        return Call("inspect", [self.made("build", size)], {"html": out.with_suffix(".html")})

    def export_data(self, size: int, out: Path) -> Call:
        return Call("export_data", [self.made("build", size)], {"out": out, "format": "messages"})

    def train(self, size: int, out: Path) -> Call:
        settings = self._trained | {"data": self.made("build", 1), "out": out}
        return Call("train", [], {"config": "lora"}, settings | {"steps": size, "batch_size": 1})

    def export(self, _size: int, out: Path) -> Call:
        """Its size is the model's, so both figures are of the same work."""
        return Call("export", [self.made("train", 1)], {"out": out})

    def verify(self, size: int, _out: Path) -> Call:
        """Against our own server, whose start is not timed."""
        export = self.made("export", 1)
        server = Call("serve", [], {"model": export}, {"precision": "fp32"})
        url = self._servers.enter_context(serving(server.command()))
        options = {"against": url, "data": self._table(size), "shots": 0}
        return Call("verify", [export], options, {"max_new_tokens": 64})

    def _asking(self, size: int, out: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        options = {"model": self.model, "data": self.made("_few_scenes", size), "out": out}
        return options, self.loading | {"split": "all", "ways": CLASSES, "shots": 1, "limit": size}

    def evaluate(self, size: int, out: Path) -> Call:
        return Call("evaluate", ["fewshot"], *self._asking(size, out))

    def audit(self, size: int, out: Path) -> Call:
        return Call("audit", ["demos", "fewshot"], *self._asking(size, out))

    def score(self, size: int, _out: Path) -> Call:
        [predictions] = self.made("evaluate", size).glob("predictions/*.jsonl")
        return Call("score", ["fewshot"], {"predictions": predictions})

    def compare(self, size: int, _out: Path) -> Call:
        return Call("compare", [self.made("evaluate", size)] * 2)

    def ask(self, size: int, _out: Path) -> Call:
        options = {"model": self.model, "max_new_tokens": 16 * size} | self.loading
        return Call("ask", ["Write a long story about a fox who learns to cook."], options)

    def classify(self, size: int, out: Path) -> Call:
        options = {"model": self.model, "examples": self.examples(), "out": f"{out}.csv"}
        return Call("classify", [self._queries(size)], options, self.loading)

    def predict(self, size: int, out: Path) -> Call:
        options = {"model": self.model, "examples": self._table(1), "out": f"{out}.jsonl"}
        settings = self.loading | {"max_new_tokens": 64}
        return Call("predict", [self._queries(size)], options, settings)

    def _queries(self, size: int) -> Path:
        path = self._work / f"queries-{size}.csv"
        path.write_text("\n".join(["image", *map(str, self.images(size + 1)[1:])]))
        return path

    def adapt(self, size: int, out: Path) -> Call:
        settings = self._trained | {"most_steps": size, "evaluate.max_new_tokens": 64}
        return Call("run", ["adapt"], {"out": out}, settings | {"data": self._table(15 * size)})


def chat(url: str, image: Path) -> None:
    content = [image_part(image), {"type": "text", "text": "Describe this picture."}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 16}
    post(f"{url}/chat/completions", json=request)


def classify(url: str, image: Path) -> None:
    post(f"{url}/classify", files={"image": (image.name, image.read_bytes())})


ROUTES: dict[str, Callable[[str, Path], None]] = {"ask": chat, "classify": classify}
PARTS = [
    *("scenes", "documents", "rules", "build", "inspect", "export_data", "train", "export"),
    *("verify", "evaluate", "audit", "score", "compare", "ask", "classify", "predict", "adapt"),
]


def over_http(parts: Parts, part: str, size: int, variables: dict[str, str]) -> dict[str, Any]:
    """From the server's start until a few clients have had all their answers."""
    examples = {"examples": parts.examples()} if part == "classify" else {}
    server = Call("serve", [], {"model": parts.model} | examples, parts.loading)
    images, began = parts.images(size), time.perf_counter()
    with serving(server.command(), **variables) as url, ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(ROUTES[part], [url] * size, images))
        return {"seconds": time.perf_counter() - began}


def time_parts(given: argparse.Namespace, work: Path) -> None:
    servers, sizes = ExitStack(), [given.size, 10 * given.size]
    parts = Parts(given.model, given.precision, work, servers)
    variables = {"MMICL_CACHE": given.cache} if given.cache else {}
    print(f"{describe_machine()}; {given.model}\n{'':<22}", end="")
    print(*(f"{f'size {size}, s':>12}{'CPU s':>8}{'GB':>6}" for size in sizes), "  growth", sep="")
    for part in given.only:
        for interface in given.through:
            if interface == "http" and part not in ROUTES:
                continue
            line, seconds = f"{part:<13}{interface:<9}", []
            for size in sizes[:1] if given.small else sizes:
                if interface == "http":
                    figures = over_http(parts, part, size, variables)
                    line += f"{figures['seconds']:>12.1f}{'':>14}"
                else:
                    with servers:
                        call = getattr(parts, part)(size, work / f"{interface}-{part}-{size}")
                        figures = measure(getattr(call, interface)(), **variables)
                    line += "{seconds:>12.1f}{cpu_seconds:>8.1f}{peak_gb:>6.2f}".format(**figures)
                seconds.append(figures["seconds"])
            print(line if given.small else f"{line}{seconds[1] / seconds[0]:>7.1f}×", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smolvlm")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--size", type=int, default=2, help="The smaller one; an audit needs 2.")
    parser.add_argument("--small", action="store_true", help="Leave out the larger size.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--cache", help="A folder that all runs share.")
    with tempfile.TemporaryDirectory() as folder:
        time_parts(parser.parse_args(), Path(folder))
