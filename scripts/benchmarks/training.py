"""Stage II against the original method, the bare language model, and TRL.

python scripts/benchmarks/training.py CLASS_FOLDERS [--photographs N] [key=value ...]
python scripts/benchmarks/training.py CLASS_FOLDERS --trl PYTHON_WITH_TRL [--made-up]

The work is three epochs of 4-shot episodes, one for each photograph. Loading a model is not timed;
filling our cache is. With `--made-up`, a turn holds just an image or a made-up label. On a busy
machine, `--cpu-time` compares with the original alone, by the CPU time of one thread.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measuring import measure, naming_table, overridden, show

from mmicl.episodes.formats import Format, family_wording
from mmicl.episodes.prompt import render
from mmicl.io.processes import name_accelerator
from mmicl.shards.reader import Dataset
from mmicl.training.job import Job, prepare_job
from mmicl_data.build.inputs import load_data_config
from mmicl_data.build.pipeline import build

EPOCHS, PADDED_LENGTH = 3, 512
_CPU_TIME = "BENCHMARK_CPU_TIME"


def now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.process_time() if os.environ.get(_CPU_TIME) else time.perf_counter()


def one_rank() -> Any:
    """Make this process a job of one rank."""
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    name_accelerator()
    from mmicl.training.ranks.world import World

    return World.join()


def ours(job: Job) -> dict[str, Any]:
    world = one_rank()
    from mmicl.training.loop import Trainer

    with ExitStack() as stack:
        trainer, total = Trainer(job, world, stack), job.total_steps
        began, stream = now(), trainer.stream(0, total)
        log = [trainer.step(step, stream, 1e-4) for step in range(total)]
        seconds = now() - began
        warm = [trainer.batches.finish(f) for f in trainer.stream(total - total // EPOCHS, total)]
    shapes = [
        [len(b.inputs.prompts), sum(map(len, b.inputs.prompts)), sum(len(a[0]) for a in b.answers)]
        for batches in warm
        for b in batches
    ]
    return {
        "seconds": seconds,
        "warm": sum(m["seconds"] for m in log[-len(warm) :]),
        "shapes": shapes,
    }


def prepared(job: Job) -> tuple[Any, Any, Any]:
    import torch

    from mmicl.models import weights
    from mmicl.models.hardware import choose_device, choose_dtype
    from mmicl.models.loading import build_model

    device = choose_device()
    dtype = choose_dtype(job.config.precision, device)
    backbone = build_model(job.config.model, dtype).backbone
    backbone.choose_trainable(job.config.trainable)
    torch.manual_seed(0)
    return weights.cast(backbone, device, dtype), device, dtype


def bare(job: Job, shapes: list[list[int]]) -> dict[str, Any]:
    """Forward and backward on as many tokens as the warm epoch has, with no padding or update."""
    import torch

    from mmicl.models.memory import reuse_freed

    reuse_freed(2000)  # The limit gets every aid that our steps have.
    backbone, device, dtype = prepared(job)
    model, times = backbone.language_model.train(), []
    for rows, tokens, targets in [shapes[0], *shapes]:
        size = rows, round(tokens / rows), model.config.hidden_size
        vectors = torch.randn(size, device=device, dtype=dtype, requires_grad=True)
        labels = torch.ones(rows, round(targets / rows), dtype=torch.long, device=device)
        began = now()
        model(inputs_embeds=vectors, labels=labels, use_cache=False).loss.backward()
        times.append(now() - began)
    return {"seconds": sum(times[1:])}


def original(job: Job, *, dynamic: bool, steps: int = -1) -> dict[str, Any]:
    """The stock model under transformers' Trainer. It is spared decoding: pixels are in memory."""
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    backbone, device, dtype = prepared(job)
    tokens, config = backbone.tokens, job.config
    prompts = [render(episode) for episode in job.dataset.episodes("train")]
    pixels = {h: backbone.preprocess(job.dataset.image(h)) for p in prompts for h in p.images[-1:]}

    def collate(batch: list[Any]) -> dict[str, Any]:
        ids = pad_sequence([torch.tensor(tokens.prompt_ids(p)) for p in batch], True)
        ids = ids if dynamic else torch.nn.functional.pad(ids, (0, PADDED_LENGTH - ids.shape[1]))
        stacked = torch.stack([pixels[digest] for prompt in batch for digest in prompt.images])
        return {
            "input_ids": ids,
            "attention_mask": (ids != 0).long(),
            "pixel_values": stacked.to(dtype),
            "qformer_input_ids": torch.zeros(len(stacked), 0, dtype=torch.long),
            "labels": pad_sequence(
                [torch.tensor(tokens.answer_ids(p.target)) for p in batch], True, -100
            ),
        }

    settings = transformers.TrainingArguments(
        str(config.out),
        num_train_epochs=EPOCHS,
        max_steps=steps,
        per_device_train_batch_size=min(config.micro_batch_size or 16, config.batch_size),
        gradient_accumulation_steps=max(1, config.batch_size // (config.micro_batch_size or 16)),
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
    )
    trainer = transformers.Trainer(backbone.stock_model(), settings, collate, prompts)
    clock, ends = transformers.TrainerCallback(), []
    clock.on_step_end = lambda *_, **__: ends.append(now())
    trainer.add_callback(clock)
    began = now()
    trainer.train()
    return {"seconds": now() - began, "step_ends": ends}


def for_trl(dataset: Dataset, work: Path) -> Path:
    """The same turns and images."""
    records = []
    form = Format(turns=True, wording=family_wording("smolvlm"))
    for prompt in (render(episode, form) for episode in dataset.episodes("train")):
        turns = [
            {
                "role": role,
                "content": [
                    {"type": "text", "text": s} if isinstance(s, str) else {"type": "image"}
                    for s in parts
                ],
            }
            for role, parts in prompt.messages()
        ]
        for digest in prompt.images:
            (work / digest).write_bytes(dataset.image_bytes(digest))
        files = [str(work / digest) for digest in prompt.images]
        records.append({"turns": turns, "target": prompt.target, "files": files})
    (work / "episodes.json").write_text(json.dumps(records))
    return work / "episodes.json"


def two_classes(folder: Path, count: int, work: Path) -> Path:
    for own in sorted(path for path in folder.iterdir() if path.is_dir())[:2]:
        (work / "classes" / own.name).mkdir(parents=True)
        for path in sorted(own.iterdir())[: count // 2]:
            shutil.copyfile(path, work / "classes" / own.name / path.name)
    return work / "classes"


def compare(given: argparse.Namespace, work: Path) -> None:
    count = given.photographs or (6 if given.trl else 32)
    source, settings = naming_table(given.data, count, work), ["shots=4"]
    if given.made_up:
        source = two_classes(given.data, count, work)
        settings = ["labels=made_up", "ways=2", "shots=2"]
        settings += ["class_split.test=0", "class_split.validation=0"]
    build(load_data_config(str(source), settings), work / "data")
    usual = [
        "model=small",
        "model.image_size=224",
        "trainable=projection,attention_query,attention_value",
    ]
    if given.trl:
        usual = ["model=smolvlm", "model.lora.rank=16", "trainable=lora", "batch_size=2"]
    usual += [f"data={work / 'data'}", f"epochs={EPOCHS}", "log_to=[]"]
    usual = overridden(usual, given.overrides)

    def side(name: str, *more: str) -> dict[str, Any]:
        words = [sys.executable, __file__, work, *usual, f"out={work / name}", "--side", name]
        clock = {_CPU_TIME: "1", "OMP_NUM_THREADS": "1"} if given.cpu_time else {}
        return measure([*words, *more], **clock)

    sides = {"mmicl": side("ours")}
    if given.trl:
        episodes = for_trl(Dataset(work / "data"), work)
        sides["TRL SFTTrainer"] = measure(
            [given.trl, Path(__file__).parent / "peers/trl_side.py", episodes]
        )
        ratio = sides["TRL SFTTrainer"]["seconds"] / EPOCHS / sides["mmicl"]["warm"]
        print(f"With a warm cache, an epoch is {ratio:.2f}× as fast as in TRL.")
    elif given.cpu_time:
        sides["original"] = side("original")
    else:
        limit = side("bare", "--shapes", json.dumps(sides["mmicl"]["shapes"]))["seconds"]
        print(f"A warm step takes {sides['mmicl']['warm'] / limit:.2f}× the bare language model's.")
        sides |= {"original": side("original"), "original, dynamic padding": side("dynamic")}
    show(f"{EPOCHS} epochs of {count} episodes", sides, EPOCHS * count, "episodes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--photographs", type=int)
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--trl")
    against.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--made-up", action="store_true")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--shapes", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if not arguments.side:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments, Path(folder))
        sys.exit()
    task = prepare_job("stage2", arguments.overrides)
    if arguments.side in ("original", "dynamic"):
        print(json.dumps(original(task, dynamic=arguments.side == "dynamic")))
    else:
        print(json.dumps(ours(task) if arguments.side == "ours" else bare(task, arguments.shapes)))
