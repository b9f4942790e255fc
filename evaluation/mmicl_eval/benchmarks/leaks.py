"""Questions whose image a model has met with its answer: in training, or in the same prompt."""

from dataclasses import replace

from mmicl.episodes.records import Episode, Sample
from mmicl.io.errors import UserError, note
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.sets import ImageSet
from mmicl_eval.metrics.questions import Trial

LEFT_OUT = "left_out_as_trained"
"""The key under which a trial's results count the rows that were not asked for that reason."""
WITHOUT_TRAINING_IMAGES = "without_training_images"
WITHOUT_SHOWN_IMAGES = "without_shown_images"


def was_trained_on(sample: Sample, images: ImageBank, trained: ImageSet) -> bool:
    return any(trained.holds(images, image.hash) for image in sample.images)


def report_left_out(data: str, count: int, *, enough_remain: bool) -> dict[str, int]:
    """Say how many rows are left out, or refuse if too few remain. Returns that for the results."""
    if not count:
        return {}
    if not enough_remain:
        raise UserError(
            f"The model was trained on the images of {count:,} rows of {data}, and too few others "
            "remain. Give held-out data, as a build's holdout.test=0.2 makes. To score it on its "
            "training images, set training_images=keep."
        )
    note(f"Left out: {count:,} rows of {data}, on whose images the model was trained.")
    return {LEFT_OUT: count}


def without_trained(trial: Trial, data: str, images: ImageBank, trained: ImageSet) -> Trial:
    """For a benchmark that has not left them out while it read its rows."""
    kept = [q for q in trial.questions if not was_trained_on(q.episode.query, images, trained)]
    facts = report_left_out(data, len(trial.questions) - len(kept), enough_remain=bool(kept))
    return replace(trial, questions=kept, setting=trial.setting | facts)


def leaked_questions(
    trial: Trial, images: ImageBank, trained: ImageSet
) -> dict[str, set[tuple[int, str]]]:
    """The repeat and id of each question that leaks, by the name of the figure without them."""

    def pixels(sample: Sample) -> list[str]:
        return [images.pixel_hash(image.hash) for image in sample.images]

    def is_shown(episode: Episode) -> bool:
        query, shown = episode.query, episode.demonstrations
        return bool(query.images and shown) and pixels(query) in map(pixels, shown)

    episodes = {(q.repeat, q.episode.query.id): q.episode for q in trial.questions}
    leaked = {
        WITHOUT_TRAINING_IMAGES: {
            key for key, e in episodes.items() if was_trained_on(e.query, images, trained)
        },
        WITHOUT_SHOWN_IMAGES: {key for key, episode in episodes.items() if is_shown(episode)},
    }
    return {name: keys for name, keys in leaked.items() if keys}
