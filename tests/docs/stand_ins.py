"""A working directory in which the names that the docs use are tiny models and files.

A folder wins over a Hub id of the same name, so the commands run as they are written.
"""

import csv
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.docs.blocks import ROOT
from tests.runs import read_chats, write_chats

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "MODEL")
CHATS = ("chats.jsonl", "held-out.jsonl", "math.jsonl", "FILE")
RUN_TOML = """
model.source = "MODEL"
data = { train = "chats.jsonl", seq_len = 64 }
train = { out = "runs/chats", steps = 2 }
"""


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(ROOT / "examples", "examples")
    _write_models()
    _write_data()
    Path("run.toml").write_text(RUN_TOML)
    Path("script.py").write_text("import headway\nheadway.train('run.toml')\n")
    return tmp_path


def _write_models():
    for seed, name in enumerate(MODELS):
        tiny.write_llama(Path(name), seed=seed, max_position_embeddings=8192)
    unknown = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "pad_token_id": tiny.PAD}
    tiny.write_llama(Path("HuggingFaceTB/SmolLM3-3B"), **unknown, no_rope_layers=[1, 0])
    large = json.loads(Path("examples/recipes/models/llama-3.1-70b.json").read_text())
    tiny.write_model(Path("meta-llama/Llama-3.1-70B"), large)


def _write_data():
    for seed, name in enumerate(CHATS):
        write_chats(Path(name), seed=seed)
    sums = [{"question": f"{n} and {n}?", "answer": f"It is\n#### {2 * n}"} for n in range(40)]
    pairs = [
        {"prompt": chat[:1], "chosen": chat[1:], "rejected": [{"role": "assistant", "content": "No"}]}
        for chat in read_chats(Path("chats.jsonl"))
    ]
    rows = {"gsm8k-train.jsonl": sums, "gsm8k-test.jsonl": sums[:4]}
    rows |= dict.fromkeys(["pairs.jsonl", "test-pairs.jsonl", "preference-pairs.json"], pairs)
    for name, content in rows.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in content))
    Path("tinyshakespeare.txt").write_text("ROMEO:\nTo sing, and to sing of the spring.\n\n" * 60)
    Path("web").mkdir()
    pq.write_table(pa.table({"text": ["One page.", "And the other."]}), "web/0.parquet")
    # As a spreadsheet saves it: with a byte order mark, semicolons, and a last row of empty cells.
    with Path("faq.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = [[n, f'How much is "no. {n}"?', f"{n},50 €;\nanything else?"] for n in range(60)]
        csv.writer(file, delimiter=";").writerows([["No.", "Question", "Answer"], *table, [""] * 3])
