"""Readers of data sets in their native layouts, shared by building and evaluation.

Another package adds one through the entry-point group `mmicl.layouts`.
"""

from importlib.metadata import entry_points

from mmicl.io.config import suggest
from mmicl.io.errors import UserError
from mmicl.io.images.sources import ImageSource
from mmicl.layouts import episode_shards
from mmicl.layouts.base import Layout
from mmicl.layouts.chats import conversations, mic
from mmicl.layouts.folders import (
    class_folders,
    class_questions,
    labelled,
    stored_examples,
    voc,
    yolo,
)
from mmicl.layouts.hub import hugging_face
from mmicl.layouts.published import (
    captions,
    choices,
    coco,
    labels,
    many_icl,
    questions,
    regions,
    smmile,
    statements,
    sugarcrepe,
    videos,
    vl_icl,
    winoground,
    yes_no,
)
from mmicl.layouts.rows import Row
from mmicl.layouts.tables import table

__all__ = ["ImageSource", "Layout", "Row"]

BUILT_IN: dict[str, type[Layout]] = {
    "class_folders": class_folders.ClassFolders,
    "class_questions": class_questions.ClassQuestions,
    "table": table.Table,
    "imagefolder": labelled.ImageFolder,
    "caption_files": labelled.CaptionFiles,
    "label_studio": labelled.LabelStudio,
    "voc": voc.Voc,
    "yolo": yolo.Yolo,
    "datasets": hugging_face.Datasets,
    "webdataset": captions.CaptionShards,
    "episodes": episode_shards.EpisodeShards,
    "examples": stored_examples.StoredExamples,
    "conversations": conversations.Conversations,
    "llava": conversations.Llava,
    "mic": mic.Mic,
    "coco": coco.Captions,
    "coco_instances": coco.Instances,
    "karpathy": captions.Karpathy,
    "flickr30k": captions.Flickr30k,
    "diffusiondb": captions.DiffusionDb,
    "vqav2": questions.VqaV2,
    "okvqa": questions.OkVqa,
    "textvqa": questions.TextVqa,
    "stvqa": questions.StVqa,
    "gqa": questions.Gqa,
    "websrc": questions.WebSrc,
    "wikiart": labels.Wikiart,
    "miniimagenet": labels.MiniImageNet,
    "refcoco": regions.RefCoco,
    "vcr": regions.Vcr,
    "nlvr2": statements.Nlvr2,
    "nlvr": statements.Nlvr,
    "vsr": statements.Vsr,
    "msrvtt": videos.Msrvtt,
    "msrvtt_qa": videos.MsrvttQa,
    "video_captions": videos.VideoCaptions,
    "iconqa": choices.IconQa,
    "scienceqa": choices.ScienceQa,
    "puzzlevqa": choices.PuzzleVqa,
    "raven": choices.Raven,
    "raven_iq": choices.RavenIq,
    "mmbench": choices.MmBench,
    "vizwiz": questions.VizWiz,
    "vqa_form": questions.VqaForm,
    "visdial": conversations.VisDial,
    "nextqa": videos.NextQa,
    "winoground": winoground.Winoground,
    "mme": yes_no.Mme,
    "pope": yes_no.Pope,
    "hateful_memes": yes_no.HatefulMemes,
    "bongard_hoi": yes_no.BongardHoi,
    "vl_icl": vl_icl.VlIcl,
    "smmile": smmile.Smmile,
    "many_icl": many_icl.ManyIcl,
    "sugarcrepe": sugarcrepe.SugarCrepe,
}


def find_layout(kind: str) -> type[Layout]:
    if kind in BUILT_IN:
        return BUILT_IN[kind]
    added = entry_points(group="mmicl.layouts")
    if kind not in added.names:
        raise UserError(
            f"Unknown kind of source '{kind}'. {suggest(kind, [*BUILT_IN, *added.names])}"
        )
    layout: type[Layout] = added[kind].load()
    return layout
