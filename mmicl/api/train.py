"""Training one stage, in processes that the DeepSpeed launcher starts."""

from collections.abc import Sequence
from typing import Any

from mmicl.api import rank
from mmicl.api.arguments import PathLike, as_integer, as_text, as_words, words, workflow
from mmicl.api.shared.results import Training
from mmicl.training.job import prepare_job
from mmicl.training.ranks.launch import launch_or_raise


@workflow
def train(
    config: PathLike, *, ranks: int | None = None, overrides: Sequence[str] = (), **settings: Any
) -> Training:
    """Train one stage, or carry on with it, as `mmicl train` does.

    `config` is a preset's name or a YAML file. `ranks` defaults to all of this machine's GPUs.
    """
    source = as_text("config", config, "a preset's name or a YAML file")
    ranks = None if ranks is None else as_integer("ranks", ranks, 1)
    given = [*as_words(overrides), *words(settings)]
    job = prepare_job(source, given)
    if not job.report_if_finished():
        _launch(source, given, ranks)
    return Training(job.config.out)


def _launch(config: str, overrides: list[str], ranks: int | None) -> None:
    launch_or_raise(rank.__name__, ["--config", config, *overrides], ranks)
