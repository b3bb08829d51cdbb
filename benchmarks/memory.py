"""The planner's memory figure against the peak resident memory of real runs on this machine's CPU.

Each run trains a model from random weights for two steps, saves after each and exports.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.options import Parser
from benchmarks.output import GIB, print_headings, print_row, scratch_folder
from benchmarks.watch import HEADWAY_COMMAND, set_flags, watch
from tests import runs, tiny

TOLERANCE = 0.15


def llama(width: int, layers: int, vocabulary: int, **more: object) -> dict[str, object]:
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 192, "head_dim": 64}
    return tiny.llama_config(vocab_size=vocabulary, max_position_embeddings=8192, **sizes, **heads) | more


EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
# The model, rows, their length, remat and microbatches.
RUNS = {
    "small": (llama(192, 8, 4096), 4, 512, "none", 1),
    "long": (llama(192, 12, 4096), 4, 2048, "none", 1),
    "selective": (llama(192, 12, 4096), 16, 512, "selective", 1),
    "full": (llama(192, 12, 4096), 16, 512, "full", 1),
    "135m": (llama(576, 30, 49152, tie_word_embeddings=True), 1, 256, "none", 1),
    "135m-rows": (llama(576, 30, 49152, tie_word_embeddings=True), 4, 512, "none", 2),
    "experts": (llama(384, 6, 4096, **EXPERTS), 4, 512, "none", 1),
}


def measure(name: str, folder: Path) -> tuple[float, float]:
    """The predicted and the real GiB."""
    config, rows, length, remat, microbatches = RUNS[name]
    (folder / f"{name}.json").write_text(json.dumps(config))
    settings = {
        "model.source": folder / f"{name}.json",
        "model.tokenizer": folder / "tokenizer",
        "model.init": "random",
        "data.seq_len": length,
        "train.batch_size": rows,
        "train.steps": 2,
        "checkpoint.every": 1,  # The last save alone would make no copy.
        "train.remat": remat,
        "train.microbatches": microbatches,
    }
    sets = set_flags(settings)
    plan = subprocess.run([*HEADWAY_COMMAND, "plan", "--json", *sets], capture_output=True, check=True)
    train = [*HEADWAY_COMMAND, "train", "--data", folder / "chats.jsonl", "--out", folder / name, *sets]
    real = watch(train, folder / name, {}).peak_bytes
    return json.loads(plan.stdout)["layouts"][0]["memory_gib"], real / GIB


def main() -> None:
    parser = Parser("memory", __doc__)
    parser.add_argument("runs", nargs="*", help=f"some of {', '.join(RUNS)}")
    errors = []
    print_headings("Run", "Batch", "Remat", "Microbatches", "Predicted GiB", "Real GiB", "Error")
    with scratch_folder() as folder:
        tiny.write_llama(folder / "tokenizer", weights=False)
        runs.write_chats(folder / "chats.jsonl", count=1500)
        for name in parser.parse_args().runs or RUNS:
            predicted, real = measure(name, folder)
            errors.append(predicted / real - 1)
            _, rows, length, remat, microbatches = RUNS[name]
            figures = f"{predicted:.2f}", f"{real:.2f}", f"{errors[-1]:+.0%}"
            print_row(name, f"{rows} x {length:,}", remat, microbatches, *figures)
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
