"""Predictors whose behaviour is known."""

import random

from mmicl.episodes.prompt import render
from mmicl.io.config import validate
from mmicl.io.files import fingerprint
from mmicl.io.images.bank import ImageBank
from mmicl.predictors.base import Predictor
from mmicl_eval.benchmarks import find_benchmark
from mmicl_eval.running.runner import evaluate


class Fake(Predictor):
    """`rule(prompt, candidates)` gives the answer. Scores are 0 for it, and -1 for the rest."""

    def __init__(self, rule, name="fake", most_images=99):
        self.rule, self.fingerprint, self.most_images, self.asked = rule, name, most_images, []

    def fits(self, prompt):
        return len(prompt.images) <= self.most_images

    def generate_prompts(self, prompts, images, max_new_tokens=32):
        self.asked += prompts
        return [self.rule(prompt, ()) for prompt in prompts]

    def score_prompts(self, prompts, candidates, images):
        self.asked += prompts
        chosen = [self.rule(prompt, row) for prompt, row in zip(prompts, candidates, strict=True)]
        pairs = zip(chosen, candidates, strict=True)
        return [[0.0 if text == choice else -1.0 for text in row] for choice, row in pairs]


def guess(prompt, candidates, salt=0):
    return random.Random(fingerprint([repr(prompt.segments), salt])).choice(candidates)


def configured(name, data, **settings):
    return validate(find_benchmark(name), {"data": str(data)} | settings)


def perfect(benchmark):
    trials = benchmark.trials(ImageBank())
    prompts = (render(q.episode) for trial in trials for q in benchmark.asked(trial.questions))
    truth = {prompt.segments: prompt.target for prompt in prompts}
    return Fake(lambda prompt, _: truth[prompt.segments], "perfect")


def evaluated(name, data, predictor, out, **settings):
    benchmark, trained = configured(name, data, **settings), (predictor or Fake).training_images
    return evaluate(name, benchmark, lambda: predictor, out, trained=trained)
