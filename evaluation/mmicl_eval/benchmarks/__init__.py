"""The benchmarks, by the name that `mmicl eval` takes.

Another package adds one through the entry-point group `mmicl.benchmarks`.
"""

from importlib.metadata import entry_points

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl_eval.benchmarks import choices, fewshot, generated, matching, open_answers, table, yes_no
from mmicl_eval.benchmarks.base import Benchmark
from mmicl_eval.benchmarks.class_questions import ClassQuestions
from mmicl_eval.benchmarks.in_context.many_icl import ManyIcl
from mmicl_eval.benchmarks.in_context.other_keys import OtherKeys
from mmicl_eval.benchmarks.in_context.rules import Rules
from mmicl_eval.benchmarks.in_context.smmile import Smmile
from mmicl_eval.benchmarks.in_context.true_micl import TrueMicl
from mmicl_eval.benchmarks.in_context.vl_icl import VlIcl
from mmicl_eval.benchmarks.published import Published
from mmicl_eval.benchmarks.sugarcrepe import SugarCrepe, SugarCrepeSingle

__all__ = ["Published"]

BUILT_IN: dict[str, type[Benchmark]] = {
    "fewshot": fewshot.FewShot,
    "class_questions": ClassQuestions,
    "table": table.Table,
    "other_keys": OtherKeys,
    "mme": yes_no.Mme,
    "winoground": matching.Winoground,
    "winoground_mmicl": matching.WinogroundMmicl,
    "raven": matching.Raven,
    "coco": open_answers.Coco,
    "flickr30k": open_answers.Flickr30k,
    "vqav2": open_answers.VqaV2,
    "okvqa": open_answers.OkVqa,
    "textvqa": open_answers.TextVqa,
    "vizwiz": open_answers.VizWiz,
    "websrc": open_answers.WebSrc,
    "hateful_memes": yes_no.HatefulMemes,
    "scienceqa": choices.ScienceQa,
    "vsr": yes_no.Vsr,
    "iconqa": choices.IconQa,
    "visdial": choices.VisDial,
    "bongard_hoi": yes_no.BongardHoi,
    "nlvr2": yes_no.Nlvr2,
    "nlvr": yes_no.Nlvr,
    "pope": yes_no.Pope,
    "mmbench": choices.MmBench,
    "puzzlevqa": choices.PuzzleVqa,
    "video_qa": open_answers.VideoQa,
    "nextqa": choices.NextQa,
    "vl_icl": VlIcl,
    "true_micl": TrueMicl,
    "smmile": Smmile,
    "many_icl": ManyIcl,
    "sugarcrepe": SugarCrepe,
    "sugarcrepe_single": SugarCrepeSingle,
    "generated_pairs": generated.Pairs,
    "generated_matrices": generated.Matrices,
    "generated_checks": generated.Checks,
    "generated_rules": Rules,
}


def all_benchmarks() -> dict[str, type[Benchmark]]:
    return {entry.name: entry.load() for entry in entry_points(group="mmicl.benchmarks")} | BUILT_IN


def find_benchmark(name: str) -> type[Benchmark]:
    if name in BUILT_IN:  # Finding the others reads the files of every installed package.
        return BUILT_IN[name]
    if name not in (known := all_benchmarks()):
        raise UserError(f"Unknown benchmark '{name}'. {suggest(name, known)}")
    return known[name]


def listing() -> str:
    """What each benchmark needs, and where to get it."""
    lines = []
    for name, kind in all_benchmarks().items():
        hub = f"; or --data {form}" if (form := getattr(kind, "hub", "")) else ""
        lines += [
            f"{name:<20}{(kind.__doc__ or '').splitlines()[0]}",
            f"{'':<20}Needs {kind.needs}.",
        ]
        if kind.origin:
            lines.append(f"{'':<20}From {kind.origin}{hub}")
    return "\n".join(lines)
