"""TRL's preparation of a file: `python -m benchmarks.peers.trl_prepare FILE MODEL ROW_LENGTH PROCESSES...`."""

import json
import sys
import tempfile
import time
from typing import Any

from datasets import Dataset, disable_progress_bars
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer


class TimedTrainer(SFTTrainer):
    def _prepare_dataset(self, *arguments: Any, **options: Any) -> Dataset:
        started = time.perf_counter()
        dataset = super()._prepare_dataset(*arguments, **options)
        self.seconds = time.perf_counter() - started
        return dataset


def prepare(file: str, model: str, row_length: int, processes: int) -> dict[str, float]:
    """Only reading, tokenizing and packing are timed. The trainer insists on a model, so it gets a tiny one."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stand_in = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        dataset = Dataset.from_json(file, cache_dir=scratch)
        reading_seconds = time.perf_counter() - started
        config = SFTConfig(
            scratch,
            use_cpu=True,
            report_to="none",
            packing=True,
            max_length=row_length,
            dataset_num_proc=processes if processes > 1 else None,
        )
        trainer = TimedTrainer(stand_in, config, train_dataset=dataset, processing_class=tokenizer)
        rows = trainer.train_dataset.with_format("arrow")["labels"][:]
        return {
            "seconds": reading_seconds + trainer.seconds,
            "rows": len(rows),
            "tokens": sum(len(row) for row in rows),
        }


if __name__ == "__main__":
    disable_progress_bars()
    file, model, row_length, *processes = sys.argv[1:]
    print(json.dumps([prepare(file, model, int(row_length), int(count)) for count in processes]))
