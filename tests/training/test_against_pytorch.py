"""The whole command, from the data file to the export, against transformers and a PyTorch loop."""

import json

import pytest

from headway import cli
from tests import tiny
from tests.compiler import as_users_compile
from tests.runs import Run, assert_close, read_chats, write_chats

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("compiled_once")
RATES = [5e-3, 1e-2, *(1e-2 - 9e-3 * done / 8 for done in range(1, 9))]


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def mean_loss(model, tokenizer, chats):
    """Over each reply and the token that ends it, one example at a time."""
    losses = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """In a process of its own, so that the machine code is what users get."""
    folder = tmp_path_factory.mktemp("pytorch")
    run = Run(folder, data__eval=write_chats(folder / "held-out.jsonl", count=7, seed=1))
    with run.started(
        env=as_users_compile(),
        train__steps=10,
        data__pack=False,
        data__shuffle=False,
        optimizer__schedule="linear",
        optimizer__warmup_steps=2,
        optimizer__weight_decay=0.3,
        optimizer__clip_norm=2.0,
    ) as process:
        printed = process.communicate()[1]
    assert process.returncode == 0, printed
    return run


def test_ten_steps_follow_a_pytorch_loop(run):
    model, tokenizer = load(run.model)
    matrices, norms = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.3}, {"params": norms}], weight_decay=0
    )
    chats, losses, gradient_norms = read_chats(run.data) * 2, [], []
    for step, rate in enumerate(RATES):
        loss = mean_loss(model, tokenizer, chats[4 * step : 4 * step + 4])
        optimizer.zero_grad()
        loss.backward()
        gradient_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())

    assert min(gradient_norms) < 2.0 < max(gradient_norms), "some steps must be clipped, and some not"
    assert run.column("learning_rate") == pytest.approx(RATES)
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(gradient_norms, rel=1e-4)
    assert_close(run.weights(), {name: p.detach().numpy() for name, p in model.named_parameters()}, 1e-4)


def test_transformers_computes_our_evaluation_loss_from_the_export(run, capsys):
    held_out = run.settings["data__eval"]
    expected = mean_loss(*load(run.out / "model"), read_chats(held_out)).item()
    assert (
        cli.run(["eval", str(run.out), "--data", str(held_out), "--set=precision.compute=float32", "--json"])
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    assert (printed["loss"], printed["examples"]) == (pytest.approx(expected, rel=1e-5), 7)
    assert run.metrics()[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_transformers_gives_our_reply_from_the_export_and_stops_at_the_end_of_the_turn(tmp_path, capsys):
    run = Run(tmp_path, train__steps=40)
    run.data.write_text('{"prompt": "sing", "completion": "to the end"}\n')
    assert run.train() == 0
    assert cli.run(["generate", str(run.out), "--prompt", "sing", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)

    model, tokenizer = load(run.out / "model")
    chat = [{"role": "user", "content": "sing"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :].tolist()
    assert (printed["text"], printed["tokens"], reply[-1]) == ("to the end", reply, tiny.END_TURN)
