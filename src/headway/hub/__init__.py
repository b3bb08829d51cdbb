"""Where a model comes from: the Hugging Face Hub, a folder, a run or a bare config."""

from headway.hub.fingerprint import fingerprint
from headway.hub.source import (
    Source,
    declared_positions,
    fetch_weights,
    has_weights,
    read_config,
    read_json,
    resolve,
    stop_tokens,
    tokenizer_files,
)
from headway.hub.tokenizer import load_tokenizer

__all__ = [
    "Source",
    "declared_positions",
    "fetch_weights",
    "fingerprint",
    "has_weights",
    "load_tokenizer",
    "read_config",
    "read_json",
    "resolve",
    "stop_tokens",
    "tokenizer_files",
]
