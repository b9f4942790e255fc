"""A LoRA job on Qwen3-VL as its users would run it: stock transformers, peft and `Trainer`."""

from typing import Any

import peft
import torch
import training as timing
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from mmicl.episodes.prompt import render
from mmicl.models.loading import build_skeleton
from mmicl.training.job import Job

_NO_LOSS = -100


def _examples(job: Job) -> list[dict[str, Any]]:
    """The job's episodes. The stock side is spared the work on the host: all is in memory."""
    backbone, dataset = build_skeleton(job.config.model), job.dataset
    tokens, form = backbone.tokens, backbone.config.prompt_format
    prompts = [render(episode, form) for episode in dataset.episodes("train")]
    hashes = {digest for prompt in prompts for digest in prompt.images}
    tokens.measure(hashes, dataset.image)
    processor = hf.Qwen2VLImageProcessorPil.from_pretrained(job.config.model.pretrained)
    images = {digest: processor(dataset.image(digest), return_tensors="pt") for digest in hashes}
    examples = []
    for prompt in prompts:
        asked, answer = tokens.prompt_ids(prompt), tokens.target_ids(prompt.target)
        examples.append(
            {
                "input_ids": torch.tensor(asked + answer),
                "labels": torch.tensor([_NO_LOSS] * len(asked) + answer),
                "images": [images[digest] for digest in prompt.images],
            }
        )
    return examples


def _collate(examples: list[dict[str, Any]], image_token: int) -> dict[str, torch.Tensor]:
    rows = [example["input_ids"] for example in examples]
    ids, images = pad_sequence(rows, True), [i for example in examples for i in example["images"]]
    return {
        "input_ids": ids,
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True),
        "mm_token_type_ids": (ids == image_token).int(),
        "pixel_values": torch.cat([image["pixel_values"].bfloat16() for image in images]),
        "image_grid_thw": torch.cat([image["image_grid_thw"] for image in images]),
        "labels": pad_sequence([example["labels"] for example in examples], True, _NO_LOSS),
    }


def train_stock(job: Job, micro_batch: int, steps: int) -> dict[str, Any]:
    """Returns when each step ended, and the sizes by which the job can be seen to be ours."""
    examples, config = _examples(job), job.config
    assert config.model.lora
    stock = hf.AutoModelForImageTextToText.from_pretrained(
        config.model.pretrained, dtype=torch.bfloat16
    )
    adapters = peft.LoraConfig(
        r=config.model.lora.rank,
        lora_alpha=config.model.lora.alpha,
        target_modules=r".*language_model.*\.[qv]_proj",
    )
    model = peft.get_peft_model(stock, adapters)
    settings = hf.TrainingArguments(
        str(config.out),
        max_steps=steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.batch_size // micro_batch,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    image_token = stock.config.image_token_id
    trainer = hf.Trainer(model, settings, lambda some: _collate(some, image_token), examples)
    clock, ends = hf.TrainerCallback(), []
    clock.on_step_end = lambda *_, **__: ends.append(timing.now())
    trainer.add_callback(clock)
    trainer.train()
    return {
        "step_ends": ends,
        "trained_weights": model.get_nb_trainable_parameters()[0],
        "tokens_per_episode": round(sum(len(e["input_ids"]) for e in examples) / len(examples)),
    }
