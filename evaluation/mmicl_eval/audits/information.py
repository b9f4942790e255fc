"""The PID audit: how much of a model's output is unique to its text, and to its image."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.episodes.prompt import Prompt
from mmicl.errors import UserError
from mmicl.identity import spell
from mmicl.io.files import fingerprint, write_bytes
from mmicl.io.progress import track
from mmicl.predictors.base import Predictor, Representations
from mmicl_eval.asking import CHUNK, Asker
from mmicl_eval.audits.conditions import Audit
from mmicl_eval.audits.shuffle import shuffled_conditions
from mmicl_eval.pid.shares import MIN_SAMPLES, Contributions, contributions
from mmicl_eval.questions import Question
from mmicl_eval.runner import Loader

VERDICTS = {
    "x1": "The text contributes more unique information to the output than the image.",
    "x2": "The image contributes more unique information to the output than the text.",
    "balanced": "Text and image each contribute a fair part of the unique information.",
    "undetermined": "Undetermined: the shares are a ratio of noise, and should not be quoted.",
}
MAX_LAYERS = 12


def run(audit: Audit, load: Loader, layer: int = 0) -> dict[str, Any]:
    """`layer` is the one that the verdict is for. Only layer 0 has not mixed the two inputs."""
    rows = [n for n, question in enumerate(audit.trial.questions) if question.episode.query.images]
    conditions = {
        name: [questions[row] for row in rows]
        for name, questions in shuffled_conditions(audit).items()
    }
    if (count := len(audit.benchmark.asked(conditions["standard"]))) < MIN_SAMPLES:
        raise UserError(
            f"This audit cannot answer: it needs {MIN_SAMPLES} questions with a picture, and "
            f"there are {count}."
        )
    asker = Asker(load(), audit.benchmark, audit.images, audit.out)
    if type(asker.predictor).represent is Predictor.represent:
        raise UserError("This audit cannot answer: the model exposes no representations.")
    text, image, output = _represent(audit, asker, conditions["standard"], "standard")
    if np.allclose(output, output[0], rtol=1e-4, atol=1e-5):
        raise UserError("This audit cannot answer: the model's output is constant.")
    depth, seed = text.shape[1], audit.benchmark.seed
    if not -depth <= layer < depth:
        raise UserError(f"The model has the layers 0 to {depth - 1}, and no layer {layer}.")
    layer %= depth

    def at(index: int, y: np.ndarray = output, clusters: int | None = None) -> Contributions:
        return contributions(text[:, index], image[:, index], y, seed, clusters=clusters)

    spread = np.linspace(0, depth - 1, min(depth, MAX_LAYERS)).round().astype(int).tolist()
    chosen = sorted({layer, *spread})
    layers = {index: at(index) for index in track(chosen, "Decomposing layers", len(chosen))}
    main = layers[layer]
    sizes = sorted({max(2, round(main.clusters * factor)) for factor in (0.5, 0.75, 1, 1.5, 2)})
    swapped = {
        name: at(layer, _represent(audit, asker, conditions[condition], condition).output)
        for name, condition in (("text", "image_only"), ("image", "text_only"))
    }
    return {
        "n": count,
        "layer": layer,
        "metrics": {
            "text_share": 100 * main.share1,
            "image_share": 100 * main.share2,
            "text_share_over_layers": 100 * float(np.mean([c.share1 for c in layers.values()])),
        },
        "intervals": {"text_share": [100 * value for value in main.interval1]},
        "verdict": main.verdict,
        "reason": main.reason,
        "layers": {str(index): dict(found) for index, found in layers.items()},
        "clusters": {str(size): dict(at(layer, clusters=size)) for size in sizes},
        "degraded": {name: dict(found) for name, found in swapped.items()},
    }


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as saved:
            return saved.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _represent(
    audit: Audit, asker: Asker, questions: Sequence[Question], title: str
) -> Representations:
    """The states with which the model gives its own answers. They are saved as they come."""
    prompts, answered = [], asker.predict(questions, title) or []
    for part, its in zip(audit.benchmark.all_parts(questions), answered, strict=True):
        put = asker.put(part)
        said = dict(zip(its.candidates, put.candidates, strict=True))
        prompts.append(Prompt(put.prompt.segments, its.reply or said.get(its.answer or "", "")))
    parts, starts = [], range(0, len(prompts), CHUNK)
    for start in track(starts, "Reading hidden states", len(starts)):
        chunk = prompts[start : start + CHUNK]
        path = audit.out / "states" / f"{fingerprint([asker.folder.name, spell(chunk)])}.npz"
        if not _is_whole(path):
            if (found := asker.predictor.represent(chunk, audit.images)) is None:
                raise UserError("This audit cannot answer: the model exposes no representations.")
            np.savez(buffer := io.BytesIO(), *found)
            write_bytes(path, buffer.getvalue())
        with np.load(path, allow_pickle=False) as saved:
            parts.append([saved[name] for name in saved.files])
    joined = Representations(*map(np.concatenate, zip(*parts, strict=True)))
    if not all(np.isfinite(array).all() for array in joined):
        raise UserError("This audit cannot answer: the model's hidden states are not finite.")
    return joined
