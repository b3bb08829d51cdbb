"""The tokenizer that transformers builds, saved so that later runs need not import transformers.

A model's `tokenizer.json` is not enough: transformers rebuilds many tokenizers from their vocabulary, and the
result may split text otherwise than the file says. SmolLM2's does.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import tokenizers

from headway import hub
from headway.cache import cache_folder
from headway.data.atomic import whole_folder
from headway.errors import HeadwayError, InputError
from headway.hub.source import END_OF_TEXT

# Of the tokenizer that is built. Prepared data records it.
VERSION = 1
# Of the files that it is saved in.
FILES_VERSION = 2
_UNREADABLE = (OSError, TypeError, ValueError)


@dataclass(frozen=True)
class Conventions:
    """What transformers knows of a tokenizer, beside how it splits text."""

    templates: str | dict[str, str] | None
    named_tokens: dict[str, str]
    """The variables that a template gets, such as `eos_token`."""
    added_tokens: dict[str, int]
    """The ids of the tokens that are matched whole, other than white space."""
    start_token: int | None
    """None unless the tokenizer puts it before a text."""
    end_token: int
    splits_special_tokens: bool
    escapes_special_text: bool
    """Whether, at inference, a special token that a message spells out is read as ordinary text."""

    def markers(self, template: str) -> dict[str, int]:
        """The added tokens that a template spells out or names, with their ids."""
        named = {text for name, text in self.named_tokens.items() if name in template}
        return {text: token for text, token in self.added_tokens.items() if text in template or text in named}


def identify(source: hub.Source) -> str:
    """A hash of everything from which transformers builds the tokenizer."""
    config = hub.read_config(source) if source.files(["config.json"]) else {}
    facts = [
        [VERSION, version("transformers"), version("tokenizers")],
        # These choose the tokenizer's class, and the repairs that transformers makes to it.
        [config.get("model_type"), config.get("tokenizer_class"), source.revision and source.name],
        {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in hub.tokenizer_files(source)},
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def load(source: hub.Source) -> tuple[tokenizers.Tokenizer, Conventions]:
    """The tokenizer, less everything that it would add or cut by itself."""
    folder = _folder(source)
    was_saved = folder.exists()
    try:
        conventions = _saved_conventions(folder)
        backend = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    except _UNREADABLE:
        if was_saved:
            shutil.rmtree(folder, ignore_errors=True)
        backend, conventions = _build(source)
        # A cache that cannot be written costs only time.
        with suppress(HeadwayError), whole_folder(folder) as draft:
            (draft / "conventions.json").write_text(json.dumps(asdict(conventions)))
            (draft / "tokenizer.json").write_bytes(backend.to_str().encode())
    backend.encode_special_tokens = conventions.splits_special_tokens
    return backend, conventions


def load_conventions(source: hub.Source) -> Conventions:
    """Once the tokenizer is saved, this does not have to parse its vocabulary."""
    try:
        return _saved_conventions(_folder(source))
    except _UNREADABLE:
        return load(source)[1]


def _folder(source: hub.Source) -> Path:
    return cache_folder("tokenizers") / f"{identify(source)}-{FILES_VERSION}"


def _saved_conventions(folder: Path) -> Conventions:
    return Conventions(**json.loads((folder / "conventions.json").read_bytes()))


def _build(source: hub.Source) -> tuple[tokenizers.Tokenizer, Conventions]:
    loaded = hub.load_tokenizer(source)
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise InputError(
            f"The tokenizer of {source.name} cannot say which text a token covers. "
            "Set model.tokenizer to one that has a tokenizer.json."
        )
    if loaded.eos_token_id is None:
        raise InputError(f"The tokenizer of {source.name} has no end token. Set eos_token in its config.")
    added = backend.get_added_tokens_decoder()
    end_of_text = loaded.special_tokens_map.get(END_OF_TEXT)
    conventions = Conventions(
        templates=loaded.chat_template,
        named_tokens=dict(loaded.special_tokens_map),
        added_tokens={token.content: number for number, token in added.items() if token.content.strip()},
        start_token=loaded.bos_token_id if loaded.encode("a")[:1] == [loaded.bos_token_id] else None,
        end_token=backend.token_to_id(end_of_text) if end_of_text else loaded.eos_token_id,
        splits_special_tokens=bool(loaded.split_special_tokens),
        escapes_special_text=bool(getattr(loaded, "sanitize_control_tokens", False)),
    )
    backend.no_truncation()
    backend.no_padding()
    # A post-processor would also trim white space from the tokens' offsets.
    backend.post_processor = None
    return backend, conventions
