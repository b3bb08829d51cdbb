"""Time Llama 3.2 1B on the accelerators at hand, beside transformers with torch.compile. No model is downloaded."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.llama import LLAMA_1B, ROW_LENGTH, ROWS_PER_DEVICE, TINY, TINY_ROW_LENGTH
from benchmarks.options import Parser
from benchmarks.output import scratch_folder, table
from benchmarks.peers import OFFLINE, peer_python
from benchmarks.peers.job import Job
from benchmarks.watch import HEADWAY_COMMAND, TrainerFailed, set_flags, tokens_per_second, watch

PEER = "torch.compile"
TRAINERS = ("bfloat16", "fp8", "int8", PEER)
DEFAULT_TRAINERS = {
    "tpu": ["bfloat16", "int8"],
    "gpu": ["bfloat16", "fp8", PEER],
    "cpu": ["bfloat16", "fp8", PEER],
}
WARMUP_STEPS = 3
END = "<end>"

Steps = list[dict[str, float]]


def write_model(folder: Path, config: dict) -> None:
    """The config, and a tokenizer in which each word is one token."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {END: 0} | {f"w{token}": token for token in range(1, config["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END})
    )


def draw_documents(steps: int, rows: int, length: int, vocab_size: int) -> np.ndarray:
    """Each fills a row, with its end token. The words follow Zipf's law, so the loss has room to fall."""
    chances = 1 / np.arange(1, vocab_size)
    tokens = 1 + np.random.default_rng(0).choice(
        vocab_size - 1, (steps, rows, length), p=chances / chances.sum()
    )
    tokens[..., -1] = 0
    return tokens


def run_headway(
    precision: str, model: Path, documents: np.ndarray, out: Path, extra: dict[str, str]
) -> Steps:
    steps, rows, length = documents.shape
    data = out.with_suffix(".jsonl")
    with data.open("w") as file:
        for document in documents.reshape(-1, length):
            print(json.dumps({"text": " ".join(f"w{token}" for token in document[:-1])}), file=file)
    settings = {
        "model.init": "random",
        "train.steps": steps,
        "train.batch_size": rows,
        "data.seq_len": length,
        "precision.compute": precision,
    } | extra
    command = [
        *HEADWAY_COMMAND,
        "train",
        "--model",
        model,
        "--data",
        data,
        "--out",
        out,
        *set_flags(settings),
    ]
    return watch(command, out, {}).steps


def run_peer(model: Path, documents: np.ndarray, out: Path, needs_gpu: bool) -> Steps:
    data = out.with_suffix(".json")
    data.write_text(json.dumps([[[{"input_ids": row}] for row in step] for step in documents.tolist()]))
    test = [sys.executable, "-c", f"import torch; assert torch.cuda.is_available() or {not needs_gpu}"]
    python = peer_python() if subprocess.run(test, capture_output=True).returncode else sys.executable
    job = Job(str(model), "bfloat16", str(data), str(out))
    command = [python, "-m", "benchmarks.peers.compiled_transformers", job.to_json()]
    return watch(command, out, OFFLINE).steps


def summarize(runs: dict[str, Steps], devices: int) -> dict[str, dict[str, float | None]]:
    """Every trainer has the same FLOPs for a token, so one rate of MFU to speed serves all."""
    timed = {name: steps[WARMUP_STEPS:] for name, steps in runs.items()}
    own = [step for name, steps in timed.items() if name != PEER for step in steps]
    mfu_per_speed = own[0]["mfu"] * own[0]["seconds"] * devices / own[0]["tokens"] if own else None
    speeds = {
        name: tokens_per_second(steps) / (1 if name == PEER else devices) for name, steps in timed.items()
    }
    return {
        name: {
            "tokens_per_second_per_device": speed,
            "mfu": mfu_per_speed and mfu_per_speed * speed,
            "against_peer": speed / speeds[PEER] if PEER in speeds else None,
            "last_loss": runs[name][-1].get("loss"),
        }
        for name, speed in speeds.items()
    }


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = Parser("accelerator", __doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, help="Headway's precisions, and the peer")
    parser.add_count("--steps", 20, "timed steps")
    parser.add_count("--rows", ROWS_PER_DEVICE, "on each device")
    parser.add_count("--length", None, f"tokens in a row; default: {ROW_LENGTH}")
    parser.add_settings()
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this command on a CPU")
    parser.add_json()
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> int:
    arguments = parse_arguments(words)
    # Each trainer gets a process, and the device's memory, to itself. This one never starts JAX.
    findings = json.loads(
        subprocess.run([*HEADWAY_COMMAND, "doctor", "--json"], stdout=subprocess.PIPE).stdout
    )
    devices = findings["devices"]
    if not devices or (devices[0]["platform"] == "cpu" and not arguments.tiny):
        print(
            *findings["faults"],
            "JAX finds no GPU or TPU here. Install its plug-in with `pip install '.[cuda]'` or "
            "`pip install '.[tpu]'`, or try this command on the CPU with --tiny.",
            sep="\n",
            file=sys.stderr,
        )
        return 2
    platform, config = devices[0]["platform"], TINY if arguments.tiny else LLAMA_1B
    length = arguments.length or (TINY_ROW_LENGTH if arguments.tiny else ROW_LENGTH)
    shape = WARMUP_STEPS + arguments.steps, arguments.rows * len(devices), length
    documents = draw_documents(*shape, config["vocab_size"])

    runs, failures = {}, []
    with scratch_folder() as scratch:
        model, out = scratch / "model", scratch / "run"
        write_model(model, config)
        for name in arguments.trainers or DEFAULT_TRAINERS[platform]:
            print(f"Timing {name}", file=sys.stderr)
            try:
                if name == PEER:
                    runs[name] = run_peer(model, documents[:, : arguments.rows], out, platform == "gpu")
                else:
                    runs[name] = run_headway(name, model, documents, out, dict(arguments.set))
            except TrainerFailed as error:
                failures.append(f"{name} failed. {error}")
            shutil.rmtree(out, ignore_errors=True)

    report = {
        "version": 1,
        "model": "A tiny Llama" if arguments.tiny else "Llama 3.2 1B",
        "devices": f"{len(devices)} x {devices[0]['kind']}",
        "rows_per_device": arguments.rows,
        "length": length,
        "kernels": findings["kernels"],
        "results": summarize(runs, len(devices)),
        "faults": findings["faults"] + failures,
    }
    print(json.dumps(report) if arguments.json else format_report(report))
    return 1 if failures else 0


def format_report(report: dict) -> str:
    lines = [
        f"{report['model']} on {report['devices']}, {report['rows_per_device']} x {report['length']:,} tokens on each",
        f"Attention: {report['kernels']['attention']}. MFU is of the bfloat16 peak.",
        "",
    ]
    rows = [("Trainer", "Tokens/s a device", "MFU", "Against the peer", "Last loss")]
    for name, figures in report["results"].items():
        cells = (
            "" if figure is None else format(figure, style)
            for figure, style in zip(figures.values(), (",.0f", ".1%", ".2f", ".3f"), strict=True)
        )
        trainer = f"transformers, {PEER}" if name == PEER else f"Headway, {name}"
        rows.append((trainer, *cells))
    return "\n".join([*lines, *table(rows), *(f"Fault: {fault}" for fault in report["faults"])])


if __name__ == "__main__":
    sys.exit(main())
