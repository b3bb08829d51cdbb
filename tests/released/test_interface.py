"""What was released stays: a removal, a rename or another default fails here, and an addition does not."""

import ast

import pytest

from scripts import keep_interface
from scripts.keep_interface import find, members, signature

RELEASED = keep_interface.FILE.read_text().splitlines()


def released(kind):
    return {line for line in RELEASED if line.startswith(kind)}


def parameters(text):
    """The names that a call may give by position, in order; those that it may give by name; their defaults."""
    found = ast.parse(f"def f{text}: ...").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = [parameter.arg for parameter in (*positional, *found.kwonlyargs)]
    named = names[len(found.posonlyargs) :] + ["*"] * bool(found.vararg) + ["**"] * bool(found.kwarg)
    spelt = [default and ast.unparse(default) for default in defaults]
    return names[: len(positional)], set(named), dict(zip(names, spelt, strict=True))


def takes_the_calls_of(now, before):
    (order, named, defaults), (old_order, old_named, old_defaults) = parameters(now), parameters(before)
    return (
        order[: len(old_order)] == old_order
        and named >= old_named
        and all(defaults[name] == default for name, default in old_defaults.items() if default)
        and all(default for name, default in defaults.items() if name not in old_defaults)
    )


def fault_of(line):
    name, bracket, rest = line.removeprefix("python ").partition("(")
    try:
        value = find(name)
    except (AttributeError, ImportError):
        owner, _, member = name.rpartition(".")
        is_field = not bracket and isinstance(find(owner), type) and member in members(find(owner))
        return None if is_field else f"{name} is gone"
    if bracket and not takes_the_calls_of(signature(value), bracket + rest):
        return f"{name}({rest} is now {signature(value)}"
    return None


def test_commands_and_flags_stay_and_no_flag_becomes_required():
    now = set(keep_interface.command_lines())
    assert released("command") - now == set()
    for line in now - released("required"):
        command = line.removeprefix("required ").rpartition(" ")[0]
        assert not line.startswith("required") or f"command {command}" not in RELEASED, line


def test_settings_keep_their_names_defaults_and_values():
    assert released("setting") - set(keep_interface.setting_lines()) == set()


@pytest.mark.parametrize("of_pytorch", [False, True])
def test_python_names_stay_and_take_the_same_calls(of_pytorch):
    if of_pytorch:
        pytest.importorskip("torch")
    lines = [line for line in released("python") if ("headway.torch" in line) == of_pytorch]
    assert lines and sorted(filter(None, map(fault_of, lines))) == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("(x, y=1, z=2, *, a, b=None)", True),
        ("(x, y=1, a=3)", True),
        ("(x, z=2, y=1, *, a)", False),
        ("(x, y=2, *, a)", False),
        ("(x, y, *, a)", False),
        ("(x, *, y=1, a)", False),
        ("(x, /, y=1, *, a)", False),
        ("(x, y=1, *, a, b)", False),
        ("(x, y=1, *, renamed)", False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(now, is_kept):
    assert takes_the_calls_of(now, "(x, y=1, *, a)") == is_kept


def test_a_name_that_is_gone_is_noticed():
    assert all(map(fault_of, ["python headway.ops.absent", "python Reply.absent", "python headway.load(a)"]))
