"""An export's small files: the source's own, changed only where training made them untrue."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from headway import hub
from headway.hub.source import END_OF_TEXT, PROCESSOR_FILES
from headway.models import Model

DTYPE_FIELDS = ("dtype", "torch_dtype")


def small_files(
    model: Model,
    source: hub.Source,
    tokenizer: hub.Source,
    dtype: str | None,
    chat_template: str | None,
    stop_tokens: Sequence[int],
) -> dict[str, bytes]:
    """Each file's content, by its path in the export."""
    files = {path.name: path.read_bytes() for path in source.files(PROCESSOR_FILES)}
    files |= tokenizer_files(tokenizer, chat_template, stop_tokens)
    config = hub.read_config(source)
    files["config.json"] = as_json(_config(config, model, dtype))
    files["generation_config.json"] = as_json(_generation_config(config, source, tokenizer, stop_tokens))
    return files


def as_json(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def _config(original: dict[str, Any], model: Model, dtype: str | None) -> dict[str, Any]:
    config = copy.deepcopy(original)
    if config.get("quantization_config"):
        dtype = dtype or "bfloat16"
    # The repository's code is not copied, so nothing may point to it.
    config.pop("auto_map", None)
    config["tie_word_embeddings"] = model.tied
    for part in filter(None, [config, config.get("text_config")]):
        part.pop("quantization_config", None)
        if "tie_word_embeddings" in part:
            part["tie_word_embeddings"] = model.tied
        if dtype:
            part.update({field: dtype for field in DTYPE_FIELDS if field in part})
    if dtype and not any(field in config for field in DTYPE_FIELDS):
        config["dtype"] = dtype
    return config


def _generation_config(
    config: dict[str, Any], source: hub.Source, tokenizer: hub.Source, stop_tokens: Sequence[int]
) -> dict[str, Any]:
    if paths := source.files(["generation_config.json"]):
        settings = hub.read_json(paths[0])
    else:
        fields = (config.get("text_config") or {}) | config
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {name: fields[name] for name in names if fields.get(name) is not None}
    # The source's ids mean nothing to another tokenizer.
    inherited = hub.stop_tokens(source) if tokenizer.folder == source.folder or not stop_tokens else ()
    stops = list(dict.fromkeys(int(token) for token in (*stop_tokens, *inherited)))
    if stops and (set(stops) != set(hub.stop_tokens(source)) or "eos_token_id" not in settings):
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        # With this mark, transformers may make the settings anew from config.json.
        settings.pop("_from_model_config", None)
    return settings


def tokenizer_files(
    tokenizer: hub.Source, chat_template: str | None, stop_tokens: Sequence[int] = ()
) -> dict[str, bytes]:
    files = {
        str(path.relative_to(tokenizer.folder)): path.read_bytes() for path in hub.tokenizer_files(tokenizer)
    }
    if chat_template is None:
        return files
    # Loaders differ in where they look first, so every place gets the trained template, and no other stays.
    files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
    files["chat_template.jinja"] = chat_template.encode()
    ends = _end_tokens(tokenizer, chat_template, stop_tokens)
    for path in tokenizer.files(["tokenizer_config.json", "special_tokens_map.json", "chat_template.json"]):
        settings = hub.read_json(path)
        changes = {"chat_template": chat_template} if "chat_template" in settings else {}
        if (changed := settings | changes | (ends if "eos_token" in settings else {})) != settings:
            files[path.name] = as_json(changed)
    return files


def _end_tokens(tokenizer: hub.Source, chat_template: str, stop_tokens: Sequence[int]) -> dict[str, Any]:
    """Where training gave a base model an end of turn, the settings that make this its `eos_token`.

    llama.cpp stops at that token, and does not read generation_config.json.
    """
    new = set(stop_tokens) - set(hub.stop_tokens(tokenizer))
    paths = tokenizer.files(["tokenizer.json"]) + tokenizer.files(["tokenizer_config.json"])
    if not new or len(paths) < 2 or "eos_token" in chat_template:
        return {}
    vocabulary, settings = map(hub.read_json, paths)
    old = settings.get("eos_token")
    old = old.get("content") if isinstance(old, dict) else old
    ends = {token["content"] for token in vocabulary.get("added_tokens", []) if token["id"] in new} - {old}
    if len(ends) != 1 or not old or settings.get("add_eos_token"):
        return {}
    return {"eos_token": ends.pop(), END_OF_TEXT: settings.get(END_OF_TEXT, old)}
