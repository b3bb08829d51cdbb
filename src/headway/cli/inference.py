"""The commands that use a trained model: `eval` and `generate`."""

import json as json_format
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from headway.cli.options import (
    ConfigFile,
    Count,
    DataFiles,
    Json,
    Sets,
    Switch,
    Text,
    one_or_all,
    print_json,
    settings,
)
from headway.errors import InputError, tell

if TYPE_CHECKING:
    from headway.inference import Accuracy, Evaluation, Reply
    from headway.inference.replying import Prompt, Stream

MAX_TOKENS = 256


def evaluate(
    model: str,
    /,
    *,
    data: DataFiles = None,
    generate: Switch = False,
    answer: Text | None = None,
    limit: Count | None = None,
    max_tokens: Count | None = None,
    predictions: Path | None = None,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Measure a model's mean loss per target token, and the accuracy of its replies.

    Parameters
    ----------
    model
        A Hub id, a Hugging Face folder or a run folder.
    data
        A file, folder, glob or URL. May be repeated.
    generate
        Also reply to each example, and count the replies that equal its last one.
    answer
        With --generate: compare only the last match of this regular expression, or its first group.
    limit
        With --generate: take only this many examples, from the start.
    max_tokens
        With --generate: the most tokens in a reply. Default: 256.
    predictions
        With --generate: write each reply and its verdict to this file, as JSON Lines.
    """
    chosen = settings(config, sets, {"model.source": model, "data.eval": one_or_all(data)})
    if chosen.data.eval is None:
        raise InputError("there is no data to evaluate on. Give --data FILE.")
    options = {"--answer": answer, "--limit": limit, "--max-tokens": max_tokens, "--predictions": predictions}
    if not generate and (given := [name for name, value in options.items() if value is not None]):
        raise InputError(f"{given[0]} is an option of --generate. Add that.")
    if predictions:
        _check_predictions_file(predictions)
    from headway.inference import LoadedModel

    loaded = LoadedModel(chosen, tell)
    if not generate:
        result = loaded.evaluate()
        print_json(asdict(result)) if json else print(_describe_loss(result))
        return
    max_tokens = max_tokens or MAX_TOKENS
    accuracy = loaded.exact_match(answer=answer, limit=limit, max_tokens=max_tokens)
    _print_accuracy(accuracy, json)
    if accuracy.cut:
        tell(
            f"{accuracy.cut:,} of {accuracy.replies:,} replies were cut at {max_tokens} tokens, "
            "and compared as they stood. Raise --max-tokens for more."
        )
    if predictions:
        lines = (json_format.dumps(asdict(each), ensure_ascii=False) + "\n" for each in accuracy.predictions)
        predictions.write_text("".join(lines), encoding="utf-8")


def _check_predictions_file(path: Path) -> None:
    """Before the decoding, which may take hours. Only earlier predictions are written over."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--predictions {path}: name a file in a folder that exists.")
    if path.is_file():
        with path.open("rb") as file:
            if not b'{"place": '.startswith(file.read(10)):
                raise InputError(f"--predictions {path}: this file holds something else. Name a new one.")


def _describe_loss(result: "Evaluation") -> str:
    loss = f"loss {result.loss:.4f} on {result.target_tokens:,} target tokens of {result.examples:,}"
    if (accuracy := getattr(result, "preference_accuracy", None)) is None:
        return f"{loss} examples"
    return f"{loss} pairs; the chosen reply is the likelier in {accuracy:.1%}"


def _print_accuracy(result: "Accuracy", json: bool) -> None:
    if json:
        counts = {
            name: getattr(result, name) for name in ("accuracy", "correct", "replies", "cut", "unanswered")
        }
        print_json(asdict(result.evaluation) | counts)
        return
    unanswered = f"; the pattern found no answer in {result.unanswered:,}" if result.unanswered else ""
    print(_describe_loss(result.evaluation))
    print(
        f"accuracy {result.accuracy:.1%}: {result.correct:,} of {result.replies:,} replies match{unanswered}"
    )


def generate(
    model: str,
    /,
    *,
    prompt: Text | None = None,
    chat: Switch = False,
    max_tokens: Count = MAX_TOKENS,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Print a model's reply to a prompt as it is written, or hold a chat.

    Parameters
    ----------
    model
        A Hub id, a Hugging Face folder or a run folder.
    prompt
        The user's turn or, for a model without a chat template, the text to continue.
    chat
        Read the user's turns from standard input, one a line. The default where there is no --prompt.
    max_tokens
        The most tokens in a reply.
    temperature
        Sample at this temperature. Default: 0, which is greedy, or 1 with --top-p.
    top_p
        Sample from the likeliest tokens whose probabilities add up to this.
    seed
        Makes the samples repeatable.
    """
    chosen = settings(config, sets, {"model.source": model})
    from headway.inference import LoadedModel

    stream = partial(
        LoadedModel(chosen, tell).stream,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
    )
    if prompt is not None and not chat:
        _print_reply(stream(prompt), json)
    else:
        _chat(stream, prompt, json)


def _chat(stream: Callable[["Prompt"], "Stream"], opening: str | None, json: bool) -> None:
    messages = []
    for turn in _turns(opening, json):
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": _print_reply(stream(messages), json).text})
    if not messages and not sys.stdin.isatty():
        raise InputError("there is nothing to reply to. Give --prompt TEXT, or turns on standard input.")


def _turns(opening: str | None, json: bool) -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    # `input` writes its prompt to standard output.
    marker = "> " if is_typed and sys.stdout.isatty() and not json else ""
    if is_typed:
        tell("Type a message and press Enter. Ctrl-D ends the chat.")
    if marker:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and a history)
    if opening is not None:
        yield opening
    while True:
        try:
            line = input(marker)
        except UnicodeDecodeError:
            raise InputError(f"standard input is not {sys.stdin.encoding} text. Convert it.") from None
        except (EOFError, KeyboardInterrupt) as ending:
            print(end="\n" if marker else "")
            if isinstance(ending, EOFError):
                return
            raise
        if line.strip():
            yield line.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")


def _print_reply(stream: "Stream", json: bool) -> "Reply":
    if json:
        print_json(asdict(stream.reply))
    else:
        piece = ""
        try:
            for piece in stream:
                print(piece, end="", flush=True)
        except BaseException:
            print(end="\n" if piece else "")
            raise
        print(flush=True)
    if not stream.reply.finished:
        tell(f"The reply was cut at {len(stream.reply.tokens)} tokens. Raise --max-tokens for more.")
    return stream.reply
