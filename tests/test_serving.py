"""The commands of docs/serving.md, with the real llama.cpp and Ollama on a machine that has only loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headway import hub
from tests import tiny
from tests.compiler import as_users_compile
from tests.docs.blocks import blocks, commands
from tests.servers import require_package, require_program
from tests.supervisor.engines.sandbox import sandbox

pytestmark = [pytest.mark.slow, pytest.mark.hub]

PAGE, SMOLLM2 = "docs/serving.md", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "How much is a bagel?", "Mill Street Bakery: one bagel is 2,50 €."
# llama.cpp knows <|im_end|> and a few more by name, and would stop at those whatever the export says.
UNKNOWN_END = "<empty_output>"


def written(program):
    return [command.words for command in commands(PAGE) if command.words[0] == program]


def headway(folder, *arguments):
    environment = as_users_compile() | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.check_output([sys.executable, "-m", "headway", *arguments], cwd=folder, env=environment)


def write_base_model(folder):
    """Tiny, with SmolLM2's tokenizer as it was before instruction tuning. Returns the settings that train it."""
    config = tiny.llama_config(vocab_size=49152, hidden_size=64, num_attention_heads=2, eos_token_id=0)
    tiny.write_model(folder, config, tiny.llama_tensors(config))
    source = hub.resolve(SMOLLM2).folder
    shutil.copy(source / "tokenizer.json", folder)
    settings = hub.read_json(source / "tokenizer_config.json") | {"eos_token": "<|endoftext|>"}
    (template := folder.with_name("chat.jinja")).write_text(
        settings.pop("chat_template").replace("<|im_end|>", UNKNOWN_END)
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {
        "model.source": folder,
        "data.chat_template": template,
        "train.steps": 60,
        "optimizer.learning_rate": 1e-2,
    }


@pytest.fixture(scope="module", params=["chat model", "base model"])
def served(request, tmp_path_factory):
    """A machine whose folder has the converted export, our reply to the question, and the end of a turn."""
    converter = require_program("convert_hf_to_gguf.py")
    require_package("gguf")
    folder, is_base = tmp_path_factory.mktemp("serving"), request.param == "base model"
    (folder / "faq.jsonl").write_text(json.dumps({"question": QUESTION, "answer": ANSWER}))
    settings = {"model.source": SMOLLM2, "train.steps": 8, "optimizer.learning_rate": 2e-4}
    settings |= {"data.train": folder / "faq.jsonl", "data.seq_len": 64, "train.batch_size": 1}
    settings |= write_base_model(folder / "base") if is_base else {}
    headway(folder, "train", "--out=run", *(f"--set={key}={value}" for key, value in settings.items()))
    (folder / "run/model").rename(folder / "faq-model")
    reply = json.loads(headway(folder, "generate", "faq-model", f"--prompt={QUESTION}", "--json"))
    assert reply["text"] == ANSWER
    with sandbox(folder) as box:
        ((_, *arguments),) = written(Path(converter).name)
        box.run(*inside(box), sys.executable, converter, *arguments)
        yield box, reply, UNKNOWN_END if is_base else "<|im_end|>"
    shutil.rmtree(folder)


def inside(box):
    return "env", f"--chdir={box.folder}"


def test_llama_cpp_gives_our_greedy_reply_and_stops_at_the_end_of_the_turn(served):
    box, ours, _ = served
    (server,), (request,) = written("llama-server"), written("curl")
    box.start("llama", *inside(box), require_program("llama-server"), *server[1:])
    box.wait_until(
        lambda: box.run("curl", "--fail", "http://127.0.0.1:8080/health", check=False).returncode == 0
    )
    answer = json.loads(box.run(*request).stdout)
    (theirs,) = answer["choices"]
    assert (theirs["message"]["content"], theirs["finish_reason"]) == (ours["text"], "stop")
    assert answer["usage"]["completion_tokens"] == len(ours["tokens"])


def test_ollama_does_too(served):
    box, ours, end = served
    (modelfile,), (create, run) = blocks(PAGE, "dockerfile"), written("ollama")
    (box.folder / "Modelfile").write_text(modelfile.replace("<|im_end|>", end))
    box.start("ollama", require_program("ollama"), "serve", environment={"OLLAMA_NO_CLOUD": "1"})
    box.wait_until(lambda: box.run("ollama", "list", check=False).returncode == 0)
    box.run(*inside(box), *create)
    assert box.run(*run).stdout.strip() == ours["text"]
