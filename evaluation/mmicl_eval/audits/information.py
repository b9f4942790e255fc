"""The PID audit: how much of a model's answer is unique to its text, and to its image."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmicl.episodes.prompt import Prompt
from mmicl.io.errors import UserError
from mmicl.io.files import fingerprint, write_bytes
from mmicl.io.progress import track
from mmicl.outputs.identity import spell
from mmicl.predictors.base import Predictor, Representations
from mmicl_eval.audits import power
from mmicl_eval.audits.conditions import MIN_GROUPS, Audit
from mmicl_eval.audits.shuffle import shuffled_conditions
from mmicl_eval.benchmarks.scoring import groups_of
from mmicl_eval.metrics.questions import Prediction, Question
from mmicl_eval.metrics.statistics import count_draws
from mmicl_eval.pid.resampling import Groups
from mmicl_eval.pid.shares import MIN_SAMPLES, Contributions, grouped_contributions
from mmicl_eval.pid.unique import Unique, unique_information
from mmicl_eval.reports.views import few_draws
from mmicl_eval.running.asking import CHUNK, Asker
from mmicl_eval.running.runner import Loader

VERDICTS = {
    "x1": "The text holds more unique information about the model's answer than the image.",
    "x2": "The image holds more unique information about the model's answer than the text.",
    "balanced": "Text and image each hold a fair part of the unique information.",
    "undetermined": "Undetermined: neither input alone clearly tells more about the answer, so "
    "the shares should not be quoted.",
}
MAX_LAYERS = 12
_SWAPS = {"text": "image_only", "image": "text_only"}
"""The condition in which each input is another sample's."""


def run(audit: Audit, load: Loader, layer: int = 0) -> dict[str, Any]:
    """`layer` is the one that the verdict is for. Only layer 0 has not mixed the two inputs."""
    rows = [n for n, question in enumerate(audit.trial.questions) if question.episode.query.images]
    conditions = {
        name: [questions[row] for row in rows]
        for name, questions in shuffled_conditions(audit).items()
    }
    asked = audit.benchmark.asked(conditions["standard"])
    if (count := len(asked)) < MIN_SAMPLES:
        raise UserError(
            f"This audit cannot answer: it needs {MIN_SAMPLES} questions with an image, and "
            f"there are {count}."
        )
    shared = groups_of([[Prediction.blank(question)] for question in asked])
    groups, plan = _groups(shared), power.plan_information(shared)
    asker = audit.asker(load)
    if type(asker.predictor).represent is Predictor.represent:
        raise UserError("This audit cannot answer: the model exposes no representations.")
    (text, image, output), answers = _represent(audit, asker, conditions["standard"], "standard")
    if np.allclose(output, output[0], rtol=1e-4, atol=1e-5):
        raise UserError("This audit cannot answer: the model's output is constant.")
    depth, seed = text.shape[1], audit.benchmark.seed
    if not -depth <= layer < depth:
        raise UserError(f"The model has the layers 0 to {depth - 1}, and no layer {layer}.")
    layer %= depth

    def at(index: int, y: np.ndarray = output, clusters: int | None = None) -> Contributions:
        return grouped_contributions(text[:, index], image[:, index], y, groups, seed, clusters)

    def unique(y: np.ndarray, given: np.ndarray) -> Unique:
        inputs = text[:, layer], image[:, layer]
        return unique_information(*inputs, _by_answer(y, given), groups, seed)

    spread = np.linspace(0, depth - 1, min(depth, MAX_LAYERS)).round().astype(int).tolist()
    chosen = sorted({layer, *spread})
    layers = {index: at(index) for index in track(chosen, "Decomposing layers", len(chosen))}
    main = layers[layer]
    sizes = sorted({max(2, round(main.clusters * factor)) for factor in (0.5, 0.75, 1, 1.5, 2)})
    swapped = {name: _represent(audit, asker, conditions[c], c) for name, c in _SWAPS.items()}
    as_asked = unique(output, answers)
    return {
        "n": count,
        "layer": layer,
        "metrics": {
            "text_share": 100 * main.share1,
            "image_share": 100 * main.share2,
            "text_share_over_layers": 100 * float(np.mean([c.share1 for c in layers.values()])),
        },
        "intervals": {"text_share": [100 * value for value in main.interval1]},
        "verdict": as_asked.verdict,
        "reason": as_asked.reason,
        "unique": dict(as_asked),
        "unique_swapped": {n: dict(unique(s.output, given)) for n, (s, given) in swapped.items()},
        "power": power.of_information(plan, as_asked),
        "notes": _notes(audit, answers, shared),
        "layers": {str(index): dict(each) for index, each in layers.items()},
        "clusters": {str(size): dict(at(layer, clusters=size)) for size in sizes},
        "degraded": {name: dict(at(layer, hidden.output)) for name, (hidden, _) in swapped.items()},
    }


def _groups(shared: np.ndarray) -> Groups:
    """By draw of demonstrations, where there are enough draws to resample, and else by image."""
    images, *draws = shared.reshape(len(shared), -1).T
    by_draw = count_draws(shared) >= MIN_GROUPS
    return Groups(np.where(draws[0] == "", images, draws[0]) if by_draw else images)


def _by_answer(states: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Each answer's mean state. A single state also echoes what did not decide the answer."""
    _, numbers, counts = np.unique(answers, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), states.shape[1]))
    np.add.at(sums, numbers, states)
    return np.asarray((sums / counts[:, None])[numbers])


def _notes(audit: Audit, answers: np.ndarray, shared: np.ndarray) -> list[str]:
    notes = [*filter(None, [few_draws(count_draws(shared))])]
    if audit.benchmark.text_is_labels:
        notes.append(
            "Pooled, the text tells which labels are on offer, even when they are shuffled. Which "
            "image each belongs to is synergy: the shuffle audit tests that."
        )
    if len(set(answers)) == 1:
        notes.append("The model gives every question the same answer, so it shows nothing.")
    return notes


def _meaning(prediction: Prediction) -> str:
    """The answer, or the text of the option whose letter it is."""
    options = dict(zip(prediction.candidates, prediction.options, strict=False))
    answer = prediction.answer or ""
    return options.get(answer, answer)


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as saved:
            return saved.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _represent(
    audit: Audit, asker: Asker, questions: Sequence[Question], title: str
) -> tuple[Representations, np.ndarray]:
    """The states with which the model answers, and its answers. Both are saved as they come."""
    prompts, answered = [], asker.predict(questions, title) or []
    for part, prediction in zip(audit.benchmark.all_parts(questions), answered, strict=True):
        asked = asker.as_asked(part)
        said = dict(zip(prediction.candidates, asked.candidates, strict=True))
        answer = prediction.reply or said.get(prediction.answer or "", "")
        prompts.append(Prompt(asked.prompt.segments, answer))
    size = CHUNK * asker.predictor.copies
    parts, starts = [], range(0, len(prompts), size)
    for start in track(starts, "Reading hidden states", len(starts)):
        chunk = prompts[start : start + size]
        path = audit.out / "states" / f"{fingerprint([asker.folder.name, spell(chunk)])}.npz"
        if not _is_whole(path):
            if (states := asker.predictor.represent(chunk, audit.images)) is None:
                raise UserError("This audit cannot answer: the model exposes no representations.")
            buffer = io.BytesIO()
            np.savez(buffer, *states)
            write_bytes(path, buffer.getvalue())
        with np.load(path, allow_pickle=False) as saved:
            parts.append([saved[name] for name in saved.files])
    joined = Representations(*map(np.concatenate, zip(*parts, strict=True)))
    if not all(np.isfinite(array).all() for array in joined):
        raise UserError("This audit cannot answer: the model's hidden states are not finite.")
    return joined, np.array([*map(_meaning, answered)])
