import pytest

from headway import InputError
from headway.config import load
from headway.config.loading import nested, to_toml
from headway.config.nearest import OTHER_NAMES


def test_flags_override_sets_which_override_the_file(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('[train]\nout = "a"\nseed = 1\nbatch_size = 2\nepochs = 3\n')
    train = load(file, ["train.out=b", "train.seed=5", "train.steps=9"], {"train.out": "c"}).train
    assert (train.out, train.seed, train.batch_size, train.steps, train.epochs) == ("c", 5, 2, 9, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optimizer.learning_rate=1e-4", 1e-4),
        ("data.pack=False", False),
        ("data.pack=false", False),
        ("model.revision=1234567", "1234567"),
        ("checkpoint.every=10m", "10m"),
        ("checkpoint.every=10", 10),
        ("data.system_prompt=a=b, [c]", "a=b, [c]"),
        ('data.train=["a", "b"]', ["a", "b"]),
        ('data.template_args={"enable_thinking": false}', {"enable_thinking": False}),
    ],
)
def test_a_value_is_read_as_people_type_it(text, expected):
    assert load(sets=[text]).flat()[text.partition("=")[0]] == expected


def test_a_setting_may_be_spaced_as_in_a_file():
    config = load(sets=["train.out = runs/a", 'model.source = "b"', "data.document_separator= "])
    assert (config.train.out, config.model.source, config.data.document_separator) == ("runs/a", "b", " ")


def test_a_dotted_key_joins_its_section():
    assert nested({"train.steps": 3, "train": {"seed": 1}}) == {"train": {"seed": 1, "steps": 3}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    file = tmp_path / "run.toml"
    file.write_bytes('[train]\r\nout = "é"\r\n'.encode(encoding))
    assert load(file).train.out == "é"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.learning_rate=1", "The nearest known one is optimizer.learning_rate."),
        ("optimiser.clip_norm=1", "The nearest known one is optimizer.clip_norm."),
        ("train.steps=0", "train.steps = 0 cannot be used: it should be greater than 0."),
        ("train.steps=true", "train.steps = true cannot be used"),
        ("optimizer.learning_rate=nan", "it should be a finite number"),
        ("checkpoint.every=soon", 'a duration such as "30s"'),
        ("data.template_args.tools=null", "cannot hold null"),
        ("train=3", "train is a section, not a setting"),
        ("train.steps", "write it as section.key=value"),
    ],
)
def test_a_wrong_setting_is_named(text, message):
    with pytest.raises(InputError) as error:
        load(sets=[text])
    assert message in str(error.value)


def test_a_fault_in_a_file_names_the_file(tmp_path):
    file = tmp_path / "run.toml"
    for text, message in [
        ("[train]\nout = runs/a\n", "line 2"),
        ("[train]\nstep = 1\n", "train.step is unknown"),
    ]:
        file.write_text(text)
        with pytest.raises(InputError, match=f"run.toml: .*{message}"):
            load(file)


def test_saved_settings_read_back_the_same(tmp_path):
    config = load(
        sets=['data.train=[{path = "a", weight = 2}, {path = "b", weight = 1}]', 'train.out=a"\\b\n']
    )
    (tmp_path / "saved.toml").write_text(to_toml(config))
    assert load(tmp_path / "saved.toml").flat() == config.flat()


def test_null_unsets_a_text_unless_it_is_quoted(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('data.system_prompt = "Be brief."\ndistill.teacher = "large"\n')
    unset = load(file, ["data.system_prompt=null", "distill.teacher=null"])
    assert (unset.data.system_prompt, unset.distill.teacher) == (None, None)
    assert load(file, ['data.system_prompt="null"']).data.system_prompt == "null"


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("train.save_steps", "checkpoint.every"),
        ("train.eval_steps", "train.eval_every"),
        ("optimizer.max_grad_norm", "optimizer.clip_norm"),
        ("lora.r", "lora.rank"),
        ("train.num_train_epochs", "train.epochs"),
    ],
)
def test_an_option_of_another_trainer_leads_to_ours(given, meant):
    assert OTHER_NAMES.keys() <= load().flat().keys()
    with pytest.raises(InputError, match=f"The nearest known one is {meant}"):
        load(sets=[f"{given}=1"])


def test_a_duration_is_written_as_in_a_flag_but_needs_its_unit():
    assert load(sets=["cluster.time_limit=1h30m"]).cluster.time_limit == 5400
    for text in ('"500"', "0s", "1e999s", "1h30", "-5m"):
        with pytest.raises(InputError, match="a duration such as"):
            load(sets=[f"checkpoint.every={text}"])
