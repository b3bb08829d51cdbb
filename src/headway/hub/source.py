"""A model's files on this machine, and what can be read from them without a framework."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headway.errors import InputError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
SMALL_FILES = ("config.json", "generation_config.json", WEIGHT_INDEX, *TOKENIZER_FILES, *PROCESSOR_FILES)
# In tokenizer_config.json: what ends a document, where an export has made `eos_token` the end of a turn.
END_OF_TEXT = "end_of_text_token"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """A model or a tokenizer. `revision` is the Hub commit, and None for what did not come from there."""

    name: str
    folder: Path
    revision: str | None = None
    # A config under a name of its own stands alone: the files beside it belong to something else.
    bare_config: str | None = None

    def files(self, patterns: Iterable[str]) -> list[Path]:
        if self.bare_config:
            return []
        return [path for pattern in patterns for path in sorted(self.folder.glob(pattern)) if path.is_file()]


def resolve(name: str | Path, revision: str | None = None) -> Source:
    """Find a Hub id, a folder, a run folder or a config file. Only the small files are downloaded."""
    name = str(name)
    path = Path(name).expanduser().absolute()
    if not name.strip():
        raise InputError("No model is named. Give a Hub id or a folder with --model.")
    if not path.exists():
        if name.lower().endswith(".json") or not HUB_ID.fullmatch(name):
            raise InputError(f"{name}: no such file or folder, and not a Hub id of the form owner/model.")
        from headway.hub.download import fetch_small_files

        folder = fetch_small_files(name, revision, SMALL_FILES)
        return Source(name, folder, revision=folder.name)
    if revision is not None:
        raise InputError(f"{name} is on this machine, so it has no revisions. Remove model.revision.")
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise InputError(f"{name} is not a config file. Give the model's folder or its config.json.")
        return Source(name, path.parent, bare_config=None if path.name == "config.json" else path.name)
    if (path / "run.json").exists():
        if not (path / "model" / "config.json").exists():
            raise InputError(
                f"The run {name} has no finished model. Let it finish, or write its last checkpoint "
                f"out with `headway export {name} --to FOLDER`."
            )
        return Source(name, path / "model")
    return Source(name, path)


def read_json(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise InputError(f"{path} gives {key} twice, with different values. Keep one.")
        return found

    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=unique)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def read_config(source: Source) -> dict[str, Any]:
    path = source.folder / (source.bare_config or "config.json")
    if not path.is_file() and source.files(["adapter_config.json"]):
        raise InputError(
            f"{source.name} holds an adapter, not a whole model. "
            "Give its base as the model, and its folder as lora.adapter."
        )
    if not path.is_file():
        raise InputError(f"{source.name} has no config.json, so it is not a Hugging Face model.")
    return read_json(path)


def declared_positions(source: Source) -> int | None:
    """The length that the model was made for, if its config says. A family's `max_length` takes JAX to find."""
    config = read_config(source) if source.bare_config or source.files(["config.json"]) else {}
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    limit = text.get("max_position_embeddings") or text.get("n_positions")
    return limit if isinstance(limit, int) and limit > 1 else None


def tokenizer_files(source: Source) -> list[Path]:
    return source.files(TOKENIZER_FILES)


def stop_tokens(source: Source) -> tuple[int, ...]:
    """The ids that the source itself says end a reply: its generation settings', or else its config's."""
    places: list[tuple[str, Any]] = [
        (path.name, read_json(path)) for path in source.files(["generation_config.json"])
    ]
    if source.bare_config or source.files(["config.json"]):
        config = read_config(source)
        places += [(source.bare_config or "config.json", it) for it in (config, config.get("text_config"))]
    for file, place in places:
        if isinstance(place, dict) and (value := place.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(type(it) is int for it in ids):
                raise InputError(
                    f"{source.folder / file}: eos_token_id must be a token's number, or a list of them."
                )
            return tuple(ids)
    return ()


def fetch_weights(source: Source) -> list[Path]:
    """The safetensors files, downloaded if need be. Pickled weights can run code, and are never read."""
    names = weight_file_names(source)
    if source.revision is not None:
        from headway.hub.download import fetch_files

        fetch_files(source.name, source.revision, [n for n in names if not (source.folder / n).is_file()])
    for name in names:
        if source.bare_config or not (source.folder / name).is_file():
            raise InputError(_missing_weights(source, name))
    return [source.folder / name for name in names]


def has_weights(source: Source) -> bool:
    """Whether they need no download."""
    return all((source.folder / name).is_file() for name in weight_file_names(source))


def weight_file_names(source: Source) -> list[str]:
    # As in transformers, a single file wins over an index that an earlier save left behind.
    if source.files([WEIGHTS]) or not source.files([WEIGHT_INDEX]):
        return [WEIGHTS]
    index = source.folder / WEIGHT_INDEX
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise InputError(f"{index} has no weight_map. Download or save the model again.")
    names = sorted({str(name) for name in places.values()})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise InputError(f"{index} lists {name!r}, which is not a safetensors file beside it.")
    return names


def _missing_weights(source: Source, name: str) -> str:
    if name != WEIGHTS:
        return f"{source.name} lacks {name}, which its index lists. Download or copy the model again."
    return (
        f"{source.name} has no weights in safetensors files. Headway never loads pickled weights "
        "(pytorch_model.bin): convert those with transformers' save_pretrained. To train from "
        'scratch, set model.init = "random".'
    )
