"""Distillation from teachers of other families, against transformers and PyTorch, and through the command."""

import json
import os
import shutil

import jax
import numpy as np
import pytest

from headway import cli, hf, hub, models
from headway.config import Config
from headway.config.loading import load
from headway.ops import on_targets
from headway.plan.tuning import all_frozen
from headway.step.distillation import Distillation
from headway.training.job import plan_job
from tests import tiny
from tests.runs import Run, assert_close, assert_same_bits, read_chats, write_chats
from tests.sharding.steps import ROWS, make_batch, step
from tests.training.test_killed import kill

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("compiled_once")
slow = pytest.mark.slow
WEIGHT, TEMPERATURE, CHUNK = 0.7, 2.0, 13
SIZES = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": tiny.VOCAB_SIZE,
}
TEACHERS = {
    # Its table has more padding than the student's, and does not divide.
    "gemma2": SIZES | {"vocab_size": 331, "final_logit_softcapping": 3.0, "sliding_window": 5},
    "mixtral": SIZES | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "granite": SIZES | {"logits_scaling": 0.5, "vocab_size": 310},
    "gpt2": {"vocab_size": tiny.VOCAB_SIZE, "n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 64},
}
SPLIT = {"sharding__fsdp": 2, "sharding__tensor": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family, fields in TEACHERS.items():
        torch.manual_seed(0)
        tokens = {"bos_token_id": tiny.START, "eos_token_id": tiny.END}
        config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **tokens, **fields)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / family)
        tiny.write_tokenizer(root / family)
    tiny.write_llama(root / "llama")
    return root


def in_transformers(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def mean_terms(student, teacher, examples, reverse):
    """An example is its tokens, its targets, and which of those count. Each runs alone."""
    own, taught = (
        torch.cat([model(tokens[None]).logits[0, counted] for tokens, _, counted in examples])
        for model in (student, teacher)
    )
    shared = min(own.shape[1], taught.shape[1])
    log_q, log_p = (torch.log_softmax(it[:, :shared] / TEMPERATURE, -1) for it in (own, taught.detach()))
    kl = (log_q.exp() * (log_q - log_p) if reverse else log_p.exp() * (log_p - log_q)).sum(-1).mean()
    entropy = torch.nn.functional.cross_entropy(own, torch.cat([it[counted] for _, it, counted in examples]))
    return {"loss": WEIGHT * TEMPERATURE**2 * kl + (1 - WEIGHT) * entropy, "kl": kl, "cross_entropy": entropy}


def examples_of(batch):
    return [
        [
            torch.tensor(array[row][batch["segments"][row] == segment])
            for array in (batch["tokens"], np.int64(batch["targets"]), batch["weights"] > 0)
        ]
        for row, sizes in enumerate(ROWS)
        for segment in range(1, len(sizes) + 1)
    ]


@pytest.mark.parametrize(
    ("family", "reverse", "split"),
    [
        pytest.param("gemma2", False, {}, marks=slow),
        ("mixtral", True, {"fsdp": 2, "tensor": 2, "microbatches": 2}),
        pytest.param("gemma2", False, {"stage": 2, "sequence": 2, "microbatches": 2}, marks=slow),
        pytest.param("granite", True, {"tensor": 2, "sequence": 2, "mode": "explicit"}, marks=slow),
        pytest.param("mixtral", False, {"expert": 2, "data": 2, "remat": "full"}, marks=slow),
        pytest.param("gpt2", True, {"mode": "explicit"}, marks=slow),
    ],
)
def test_a_step_on_packed_rows_has_pytorch_s_loss_and_gradients_and_no_full_logits(
    folders, monkeypatch, family, reverse, split
):
    monkeypatch.setattr(on_targets, "CPU_TOKENS_AT_A_TIME", CHUNK)
    (_, model, weights), (source, teacher, taught) = (tiny.load(folders / it) for it in ("llama", family))
    frozen = all_frozen(teacher, source, Config().replace({"precision.compute": "float32"}))
    objective = Distillation(frozen, weight=WEIGHT, temperature=TEMPERATURE, reverse=reverse)
    batch = make_batch(300)
    found = step(model, weights, batch, objective=objective, teacher_weights=taught, **split)

    student = in_transformers(folders / "llama")
    terms = mean_terms(student, in_transformers(folders / family), examples_of(batch), reverse)
    terms["loss"].backward()
    assert_close(
        jax.device_get(found.losses), {name: it.detach().numpy() for name, it in terms.items()}, 1e-5
    )
    gradients = {name: it.grad.numpy() for name, it in student.named_parameters()}
    expected = {
        name: np.reshape([gradients[single] for single in model.single_names(name, param)], param.shape)
        for name, param in model.params.items()
    }
    assert_close(jax.device_get(found.gradients), expected, 1e-5)

    # Whatever spans a device's run of a vocabulary is a table, a part of one, or a chunk of logits.
    tensor = split.get("tensor", 1)
    runs = {-(-it.vocab_size // tensor) for it in (model, teacher)}
    beside = {size for shape in found.shapes() if runs & set(shape) for size in shape} - runs - {1}
    widths = {it.width // parts for it in (model, teacher) for parts in (1, 2)}
    assert CHUNK in beside and beside - {CHUNK, 2} <= widths


def distilling(folder, teacher, name="run", **settings):
    chosen = {"distill__weight": WEIGHT, "distill__temperature": TEMPERATURE, "distill__direction": "reverse"}
    return Run(folder, name, distill__teacher=teacher, **chosen | settings)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, folders):
    folder = tmp_path_factory.mktemp("distilled")
    teacher = shutil.copytree(folders / "gemma2", folder / "teacher")
    run = distilling(folder, teacher, train__steps=8, checkpoint__every=4)
    assert (
        run.train(data__eval=write_chats(folder / "held-out.jsonl", count=7, seed=1), train__eval_every=4)
        == 0
    )
    return run


def test_a_run_reports_its_terms_and_an_evaluation_loss_that_is_the_cross_entropy(finished):
    kl, entropy = (np.array(finished.column(name)) for name in ("kl", "cross_entropy"))
    assert finished.column("loss") == pytest.approx(
        WEIGHT * TEMPERATURE**2 * kl + (1 - WEIGHT) * entropy, rel=1e-5
    )
    earlier, later = finished.column("eval_kl")
    assert later < earlier

    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(finished.model), []
    for chat in read_chats(finished.out.parent / "held-out.jsonl"):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        examples.append((tokens[:-1], tokens[1:], torch.arange(1, len(tokens)) >= len(prompt)))
    pair = map(in_transformers, (finished.out / "model", finished.settings["distill__teacher"]))
    terms, last = mean_terms(*pair, examples, reverse=True), finished.metrics()[-1]
    assert last["eval_loss"] == pytest.approx(terms["cross_entropy"].item(), rel=1e-5)
    assert last["eval_kl"] == pytest.approx(terms["kl"].item(), rel=1e-5)


def test_no_checkpoint_holds_the_teacher(finished):
    saved = " ".join(str(path.relative_to(finished.out)) for path in finished.out.glob("checkpoints/8/**/*"))
    assert "input_layernorm" in saved
    assert "teacher" not in saved and "pre_feedforward_layernorm" not in saved


def test_a_killed_run_resumes_bit_for_bit(finished, capsys):
    run = Run(finished.out.parent, "killed", **finished.settings)
    kill(run, "write", 8)
    assert run.train() == 0
    told = " ".join(capsys.readouterr().err.split())
    assert "Resuming from step 4." in told and "0.7 x 2^2 x reverse KL + 0.3 x cross-entropy" in told
    assert [run.column(it) for it in ("loss", "kl")] == [finished.column(it) for it in ("loss", "kl")]
    assert_same_bits(run.weights(), finished.weights())


@slow
def test_one_device_fsdp_with_tensor_and_a_supervised_pair_give_the_same_losses(finished):
    def losses(name, devices, *flags, **split):
        run = Run(finished.out.parent, name, **finished.settings | split)
        with run.started(*flags, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}) as process:
            told = process.communicate()[1]
        assert process.returncode == 0, told
        assert json.loads((run.out / "run.json").read_text())["devices"].startswith(
            f"{devices + len(flags)} "
        )
        return [value for column in ("loss", "kl", "grad_norm") for value in run.column(column)]

    expected = pytest.approx(losses("one", 1), rel=1e-5)
    assert losses("split", 4, **SPLIT) == expected
    assert losses("supervised", 1, "--hosts=2") == expected


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"lora__rank": 4, "precision__frozen": "int8"},
        {"precision__compute": "fp8", "precision__scaling": "delayed"},
        {"precision__compute": "int8", **SPLIT},
    ],
    ids=["lora", "fp8", "int8"],
)
def test_it_learns_text_from_another_run_with_lora_and_in_eight_bits(finished, tmp_path, settings):
    run = distilling(tmp_path, finished.out, train__steps=6, distill__weight=1, **settings)
    run.data.write_text('{"text": "the end of the song is to sing"}\n')
    assert run.train() == 0
    assert 0 < run.column("kl")[-1] < 0.8 * run.column("kl")[0]


@slow
def test_a_branch_may_take_another_teacher_and_resumes_with_it(finished, folders, tmp_path):
    branch = ["train", f"--from={finished.out}", f"--out={tmp_path / 'branch'}", "--set=train.steps=9"]
    for _ in range(2):
        assert cli.run([*branch, f"--set=distill.teacher={folders / 'granite'}"]) == 0
    fingerprints = json.loads((tmp_path / "branch" / "run.json").read_text())["fingerprints"]
    assert fingerprints["distill.teacher"] == hub.fingerprint(hub.resolve(folders / "granite"))


@pytest.fixture
def refusal(monkeypatch, capsys):
    """The message of a run that must stop before it reads a weight."""
    monkeypatch.setattr(hf, "load_weights", lambda *_: pytest.fail("a weight was read"))

    def of(run, **changes):
        assert run.train(**changes) == 2
        return " ".join(capsys.readouterr().err.split())

    return of


def test_a_resume_keeps_its_teacher_and_its_loss(finished, folders, refusal, tmp_path):
    run = Run(tmp_path, **finished.settings)
    shutil.copytree(finished.out, run.out)
    assert "distill.temperature was 2.0 and is now 3.0" in refusal(run, distill__temperature=3)
    assert "distill.teacher was" in refusal(run, distill__teacher=folders / "granite")

    moved = shutil.copytree(folders / "gemma2", tmp_path / "moved")
    assert run.train(distill__teacher=moved) == 0
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(7).tobytes())
    assert "cannot resume" in refusal(run, distill__teacher=moved)


def test_a_teacher_with_other_tokens_is_refused_with_the_difference(tmp_path, refusal):
    teacher = tiny.write_llama(tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    a, b, count = ids["a"], ids["b"], len(ids)
    ids |= {"a": b, "b": a, "<think>": count}
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    told = refusal(distilling(tmp_path, teacher))
    assert (
        f"of {count + 1} tokens against {count}: only the teacher has 1 token(s) ('<think>' = {count})"
        in told
    )
    assert f"2 token(s) differ, such as 'a', which is {a} for the model and {b} for the teacher" in told
    assert cli.run(["plan", "--model", str(tmp_path / "llama"), f"--set=distill.teacher={teacher}"]) == 2


def test_teachers_and_settings_that_cannot_work_are_refused(folders, tmp_path, refusal):
    run = distilling(tmp_path, folders / "gpt2")
    short = tiny.write_llama(tmp_path / "short", vocab_size=280)
    bare = tiny.write_model(tmp_path / "bare", tiny.llama_config(vocab_size=400))
    for changes, message in [
        ({"data__seq_len": 128}, "gpt2 has only 64 positions"),
        (SPLIT, "in the teacher, sharding.tensor = 2 does not divide 3 heads"),
        (
            {"distill__teacher": short},
            "has a vocabulary of 280 and the model one of 320, so the teacher lacks",
        ),
        ({"distill__teacher": bare}, "has a vocabulary of 400 and the model one of 320"),
        ({"distill__teacher": tiny.write_llama(tmp_path / "empty", weights=False)}, "empty has no weights"),
        ({"distill__teacher": tmp_path / "absent"}, "absent: no such file or folder"),
        ({"distill__teacher": ""}, 'distill.teacher = "" cannot be used'),
        ({"distill__revision": "main"}, "Remove distill.revision"),
        ({"distill__teacher": None}, "weight needs distill.teacher"),
        ({"distill__weight": 1.5}, "distill.weight = 1.5 cannot be used"),
    ]:
        assert message in refusal(run, **changes)


def test_a_row_length_that_nobody_chose_suits_the_teacher_too(folders):
    config = load(values={"model.source": str(folders / "llama"), "distill.teacher": str(folders / "gpt2")})
    assert plan_job(config, print).config.data.seq_len == 64


def test_a_teacher_s_flops_are_one_forward_pass(folders):
    teacher = models.describe(hub.read_config(hub.resolve(folders / "gemma2")), "teacher")
    flops = [
        models.training_flops(it, np.array([9, 4]), 5)
        for it in (teacher, all_frozen(teacher, None, Config()))
    ]
    assert flops[1] == pytest.approx(flops[0] / 3)
