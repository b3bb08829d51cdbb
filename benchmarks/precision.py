"""Pre-train one small model in bfloat16, in FP8 with each recipe and in int8, and compare the evaluation losses.

    python -m benchmarks.precision --data tinyshakespeare.txt

The exit status is 1 unless each ends within 1% of bfloat16. Tokens are bytes, so that the blocks, where the
8-bit products are, do nearly all of the work.
"""

import json
import statistics
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from benchmarks.options import Parser
from benchmarks.output import scratch_folder, table
from benchmarks.watch import read_metrics
from headway import cli

RECIPES = {
    "bfloat16": ["precision.compute=bfloat16"],
    "FP8, current scaling": ["precision.compute=fp8"],
    "FP8, delayed scaling": ["precision.compute=fp8", "precision.scaling=delayed"],
    "int8": ["precision.compute=int8"],
}
SETTINGS = ["model.init=random", "data.seq_len=128", "train.batch_size=16", "optimizer.learning_rate=1e-3"]
END = "<|end|>"
MODEL = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
HELD_OUT = 0.05
TOLERANCE = 0.01


def main() -> int:
    parser = Parser("precision", __doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file in UTF-8")
    parser.add_count("--steps", 300, "of each run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    text = arguments.data.read_text(encoding="utf-8-sig")
    length = [f"train.steps={arguments.steps}", f"train.eval_every={arguments.steps}"]
    losses: list[float] = []
    rows = [("Precision", "Evaluation loss", "From bfloat16", "Median step")]
    with scratch_folder() as folder:
        write_inputs(folder, text)
        for number, (name, recipe) in enumerate(RECIPES.items()):
            steps = train(folder, f"run{number}", [*recipe, *length, f"train.seed={arguments.seed}"])
            losses.append(steps[-1]["eval_loss"])
            seconds = statistics.median(step["seconds"] for step in steps)
            rows.append(
                (name, f"{losses[-1]:.4f}", f"{losses[-1] / losses[0] - 1:+.2%}", f"{seconds * 1e3:.0f} ms")
            )
    print("\n".join(table(rows)))
    return int(any(abs(loss / losses[0] - 1) > TOLERANCE for loss in losses))


def write_inputs(folder: Path, text: str) -> None:
    cut = round(len(text) * (1 - HELD_OUT))
    (folder / "train.txt").write_text(text[:cut], encoding="utf-8")
    (folder / "eval.txt").write_text(text[cut:], encoding="utf-8")
    model = folder / "model"
    model.mkdir()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(model / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (model / "tokenizer_config.json").write_text(json.dumps(about))
    (model / "config.json").write_text(json.dumps(MODEL))


def train(folder: Path, name: str, settings: list[str]) -> list[dict[str, float]]:
    """The run's metrics."""
    places = [f"--model={folder / 'model'}", f"--data={folder / 'train.txt'}", f"--out={folder / name}"]
    settings = [*SETTINGS, f"data.eval={folder / 'eval.txt'}", *settings]
    if status := cli.run(["train", *places, *(f"--set={setting}" for setting in settings)]):
        sys.exit(status)
    return read_metrics(folder / name)


if __name__ == "__main__":
    sys.exit(main())
