"""Object stores and the Hugging Face Hub, through fsspec."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from headway.errors import HeadwayError, InputError, first_line

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# The stores' names for a value that changes whenever an object's content does.
CONTENT_IDS = ("ETag", "md5Hash", "generation", "etag", "blob_id")


def list_files(pattern: str) -> tuple[list[tuple[str, int, str]], bool]:
    """Each file's URL, size and content id (empty if the store has none), and whether this is a folder."""
    protocol = pattern.partition("://")[0]
    store, path = _connect(pattern)
    with _explained(pattern):
        store.invalidate_cache()
        try:
            if protocol in ("http", "https"):
                return [(pattern, *_measure(store, pattern, store.info(pattern)))], False
            is_glob = any(sign in path for sign in "*?[")
            matches = store.glob(path, detail=True) if is_glob else {path: store.info(path)}
        except FileNotFoundError:
            return [], False
        found: dict[str, dict[str, Any]] = {}
        for name, info in matches.items():
            found.update(store.find(name, detail=True) if info["type"] == "directory" else {name: info})
        files = [
            (f"{protocol}://{name}", *_measure(store, name, info))
            for name, info in found.items()
            if not name.endswith("/")  # Consoles make empty objects to stand for folders.
        ]
        return files, not is_glob and matches[path]["type"] == "directory"


@contextmanager
def open_file(url: str) -> Iterator[IO[bytes]]:
    store, path = _connect(url)
    with _explained(url), store.open(path, "rb", block_size=2 << 20) as stream:
        yield io.BufferedReader(stream, 1 << 16)  # fsspec's own `readline` takes no limit.


def _measure(store: Any, name: str, info: dict[str, Any]) -> tuple[int, str]:
    size = len(store.cat_file(name)) if info["size"] is None else info["size"]
    content_id = next((str(info[key]) for key in CONTENT_IDS if info.get(key)), "")
    # A web server's tag is often a time and a length, which tells versions of one address apart, no more.
    address = name if "://" in name else ""
    return size, content_id and f"{address}{size}-{content_id}"


def _connect(url: str) -> tuple[Any, str]:
    import fsspec

    protocol = url.partition("://")[0]
    try:
        return fsspec.url_to_fs(url)
    except ImportError as error:
        fix = f"Run: pip install 'headway[{EXTRAS[protocol]}]'" if protocol in EXTRAS else error
        raise InputError(f"{url}: reading {protocol}:// needs a package that is missing. {fix}") from error
    except ValueError as error:
        raise InputError(f"{url} cannot be opened: {error}. Use a path, hf://, s3:// or gs://.") from error


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """Each store's client has errors of its own, with no common base."""
    try:
        yield
    except Exception as error:
        package = type(error).__module__.partition(".")[0]
        if package == "headway" or (package == "builtins" and not isinstance(error, OSError | ValueError)):
            raise
        raise (InputError if isinstance(error, PermissionError) else HeadwayError)(
            f"{url} cannot be read: {first_line(error)}. Check the address, the network and your credentials."
        ) from error
