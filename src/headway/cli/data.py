"""`headway data`: see, check and prepare what a run would train on."""

import os
import re
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App

from headway.cli.options import (
    ConfigFile,
    Count,
    Json,
    Sets,
    one_or_all,
    print_json,
    settings,
)
from headway.errors import InputError, tell

if TYPE_CHECKING:
    from headway.config.data import DataSettings
    from headway.hub import Source

app = App(name="data", help="See, check and prepare what a run would train on.")


@app.command
def show(
    *file: str,
    model: str | None = None,
    rows: str = "3",
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Show examples as the model gets them, with the trained tokens marked.

    Parameters
    ----------
    file
        A file, folder, glob or URL, prepared data, or a TOML file of settings.
    model
        The model whose tokenizer and chat template are used.
    rows
        How many examples to show, or `all`.
    """
    if rows != "all" and not re.fullmatch(r"0*[1-9][0-9]{0,17}", rows):
        raise InputError(f"--rows {rows}: give a number from 1 up, or `all`.")
    data, tokenizer = _choose(file, model, config, sets)
    from headway.cli.data_output import print_example
    from headway.data import Formatter, showing

    formatter = Formatter(tokenizer, data)
    shown = 0

    def as_json(example: showing.Shown) -> dict[str, object]:
        tokens, trained = example.tokens.tolist(), example.trained.astype(int).tolist()
        return {"text": formatter.decode(tokens), "tokens": tokens, "trained": trained}

    with closing(showing.examples(data, tokenizer, formatter, tell, whole_documents=json)) as examples:
        for example in islice(examples, None if rows == "all" else int(rows)):
            shown += 1
            if json:
                sides = {name: as_json(side) for name, side in example.sides.items()}
                print_json({**as_json(example), "place": example.place, "notes": example.notes, **sides})
            else:
                for sequence in example.sides.values() or [example]:
                    print_example(sequence, formatter.decode)
    if not shown:
        raise InputError("no example is left to train on, for the reasons above.")


@app.command
def check(
    *file: str,
    model: str | None = None,
    sample: Count | None = None,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Read all the data, and report its lengths, packing, duplicates and every row that is skipped.

    With `--set data.eval=...` it also finds what the evaluation data shares with the training data.

    Parameters
    ----------
    file
        A file, folder, glob or URL, prepared data, or a TOML file of settings.
    model
        The model whose tokenizer and chat template are used.
    sample
        Read only this many rows from the start of each source.
    """
    data, tokenizer = _choose(file, model, config, sets)
    from headway.cli.data_output import print_report
    from headway.data.check import read_all, refuse_as_a_run_would
    from headway.data.figures import report

    with read_all(data, tokenizer, sample, tell) as checked:
        figures = {**report(checked), "sample": sample}
        if json:
            print_json(figures)
        else:
            print_report(figures, data.seq_len)
        refuse_as_a_run_would(checked, data)


@app.command
def prepare(
    file: str | None = None,
    /,
    *,
    to: str,
    model: str | None = None,
    shard: str = "0/1",
    workers: Count | None = None,
    ray: str | None = None,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Tokenize ahead of time, into a folder that `--data` takes. The same command again continues.

    Parameters
    ----------
    file
        A file, folder, glob or URL, or a TOML file of settings.
    to
        The folder to write.
    model
        The model whose tokenizer and chat template are used.
    shard
        I/N: do only part I of N, counting from 0, as one task of an array.
    workers
        Processes to use on this machine. By default, one for each core if the data is large.
    ray
        The address of a Ray cluster to work on, or `auto` on one of its nodes.
    """
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard {shard}: write I/N with I from 0 to N - 1, such as 0/4, 1/4, 2/4 and 3/4.")
    if "://" in to:
        raise InputError(f"--to {to}: give a folder on a local or mounted file system, and upload it after.")
    if ray and workers:
        raise InputError("--workers is for this machine, and Ray uses the cores of its cluster. Give one.")
    data, tokenizer = _choose((file,) if file else (), model, config, sets)
    source, *others = data.sources("train")
    if others:
        raise InputError("data.train has several sources. Prepare each into a folder, and mix the folders.")
    from headway.data import opening, prepared, ray_tasks
    from headway.data.workers import write_locally

    engine = partial(ray_tasks.write_on_ray, address=ray) if ray else partial(write_locally, workers=workers)
    anywhere = opening.with_absolute_paths(data)
    part = (int(match[1]), int(match[2]))
    folder = Path(os.path.expanduser(to))  # noqa: PTH111 (Path's raises for ~name)
    store = prepared.prepare(source, anywhere, tokenizer, folder, tell, part=part, engine=engine)
    result: dict[str, object] = {"complete": store is not None}
    if store:
        counts = opening.pack_ahead(store, data, tell).counts
        result.update(examples=counts.examples, tokens=counts.tokens, target_tokens=counts.target_tokens)
        tell(f"{to} is complete. Train on it with --data {to}")
    if json:
        print_json(result)


def _choose(
    files: tuple[str, ...], model: str | None, config: Path | None, sets: list[str] | None
) -> tuple["DataSettings", "Source"]:
    from headway import hub

    if not config and len(files) == 1 and files[0].endswith(".toml"):  # As `train` and `plan` take it.
        config, files = Path(files[0]), ()
    chosen = settings(config, sets, {"model.source": model, "data.train": one_or_all(files)})
    if chosen.data.train is None:
        raise InputError("no data is named. Give a file, or a --config that sets data.train.")
    names, data = chosen.model, chosen.data
    source = hub.resolve(names.source, names.revision) if names.source else None
    tokenizer = hub.resolve(names.tokenizer, names.tokenizer_revision) if names.tokenizer else source
    if tokenizer is None:
        raise InputError("no model is named, and its tokenizer is needed. Give --model.")
    # As in a run, a row that nobody chose stays within the model's positions.
    limit = hub.declared_positions(source) if source and "seq_len" not in data.model_fields_set else None
    if limit and limit < data.seq_len:
        data = data.model_copy(update={"seq_len": limit})
    return data, tokenizer
