"""What a file's name says: its format, and whether it is data or only lies beside data."""

import os
import re
from collections import Counter
from collections.abc import Iterable

from headway.config.reading import Format
from headway.errors import InputError

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys(["jsonl", "json", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    **dict.fromkeys(["txt", "text", "md", "rst"], "text"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], "arrow"),
    **dict.fromkeys(["arrayrecord", "array_record"], "arrayrecord"),
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec"], "tfrecord"),
}
# What the Hub, `datasets`, TensorFlow Datasets and Spark write beside the data.
COMPANIONS = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state|features)\.json"
    r"|(meta|metadata|manifest|stats|croissant)\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow|_success|_(common_)?metadata|_(committed|started)_\d+|\..*",
    re.IGNORECASE,
)
SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def suffix_of(name: str) -> str:
    """`jsonl` for `a.JSONL.gz`, and `tfrecord` for `a.tfrecord-00001-of-00064`."""
    base = re.sub(r"(-\d+-of-\d+)?(\.(gz|gzip|zst|zstd|bz2|xz))?$", "", _base(name).lower(), count=1)
    return base.rpartition(".")[2] if "." in base else ""


def choose_data_files(pattern: str, names: list[str], is_folder: bool, notes: Counter[str]) -> list[str]:
    """Leaves out what is not data, and refuses a folder that would put test data in training."""
    chosen = [name for name in names if not COMPANIONS.fullmatch(_base(name))]
    if is_folder:
        chosen = [name for name in chosen if suffix_of(name) in SUFFIXES]
        if any(SUFFIXES[suffix_of(name)] != "text" for name in chosen):
            chosen = [name for name in chosen if suffix_of(name) not in ("md", "rst")]  # Its documentation.
        _refuse_mixed_splits(pattern, chosen)
    if not chosen:
        raise InputError(
            f"{pattern} holds no data file that is known by its name (it has {_some(names)}). "
            "Name the files with a glob, and set data.format if their format is not recognised."
        )
    if left_out := set(names).difference(chosen):
        notes[f"Files in {pattern} left out as not data ({_some(left_out)})"] += len(left_out)
    return chosen


def _refuse_mixed_splits(folder: str, names: list[str]) -> None:
    shared = len(os.path.commonprefix(names).rpartition("/")[0])  # noqa: RUF071 (they may be URLs)
    splits: dict[str, str] = {}
    for name in names:
        if match := SPLIT.search(name[shared:].lower()):
            splits.setdefault(match[1], name[: shared + match.end()])
    if "train" in splits and len(splits) > 1:
        raise InputError(
            f"{folder} holds several splits ({', '.join(sorted(splits))}). Name one, as in "
            f"'{splits['train']}*', or write '{folder.rstrip('/')}/**' to read them all."
        )


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _some(names: Iterable[str]) -> str:
    bases = sorted({_base(name) for name in names})
    return ", ".join(bases[:4]) + (", ..." if len(bases) > 4 else "")
