"""TRL's SFTTrainer on a job: `python -m benchmarks.peers.trl_trainer defaults|tuned|compiled JOB`."""

import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.integrations import moe
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.job import (
    CLIP_NORM,
    LEARNING_RATE,
    Example,
    Job,
    StepLog,
    count_tokens,
    examples_of,
    group_by_length,
    read_steps,
)


class GivenBatches:
    """TRL's samplers take a fixed number of examples a step; the benchmark's steps hold a number of tokens."""

    batches: list[list[Example]]

    def get_train_dataloader(self) -> DataLoader:
        loader = DataLoader(self.batches, batch_size=None, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


class Trainer(GivenBatches, SFTTrainer):
    pass


class LogSteps(TrainerCallback):
    def __init__(self, batches: list[list[Example]], out: str) -> None:
        self._tokens = map(count_tokens, batches)
        self._log = StepLog(out)

    def on_step_end(self, args: SFTConfig, *_: Any, **__: Any) -> None:
        self._log.add(sum(next(self._tokens) for _ in range(args.gradient_accumulation_steps)))


def multiply_experts_in(dtype: torch.dtype) -> None:
    """`grouped_mm` is transformers' default for experts and its fastest on a CPU, but autocast passes it by."""
    multiply = moe._grouped_mm
    moe._grouped_mm = lambda x, weight, offs: multiply(x, weight.to(dtype), offs)


def shared_arguments(job: Job, steps: int) -> dict[str, Any]:
    return {
        "output_dir": job.out,
        "use_cpu": True,
        "bf16": job.precision == "bfloat16",
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": CLIP_NORM,
        "save_strategy": "no",
        "report_to": "none",
    }


def train(variant: str, job: Job) -> None:
    steps = read_steps(job.steps)
    examples = examples_of(steps)
    if variant == "defaults":
        batches = [examples_of([step]) for step in steps]
        tuning = {}
    else:
        microbatches = min(job.microbatches, len(examples) // len(steps))
        batches = group_by_length(examples, len(steps), microbatches)
        multiply_experts_in(getattr(torch, job.precision))
        tuning = {
            "gradient_accumulation_steps": microbatches,
            "gradient_checkpointing": False,
            "torch_compile": variant == "compiled",
        }
    config = SFTConfig(**shared_arguments(job, len(steps)), **tuning)
    trainer = Trainer(
        job.model, config, train_dataset=Dataset.from_list(examples), callbacks=[LogSteps(batches, job.out)]
    )
    trainer.batches = batches
    trainer.train()
    trainer.model.save_pretrained(Path(job.out) / "model")


if __name__ == "__main__":
    train(sys.argv[1], Job.from_json(sys.argv[2]))
