import shutil

import pytest

from headway import hub
from headway.cache import cache_folder
from headway.data import tokenizing
from headway.data.formatting import vocabulary
from tests import tiny
from tests.data import corpus, pausing


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    return hub.resolve(tiny.write_llama(tmp_path_factory.mktemp("model"), weights=False))


@pytest.fixture
def small_shards(monkeypatch):
    """About 17 of `corpus.chats` to a shard."""
    monkeypatch.setattr(tokenizing, "SHARD_BYTES", pausing.SHARD_BYTES)


@pytest.fixture(scope="session")
def saved_tokenizers(tiny_source, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADWAY_CACHE", str(tmp_path_factory.mktemp("cache")))
        vocabulary.load(tiny_source)
        return cache_folder("tokenizers")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch, saved_tokenizers):
    """It has no tokens. It has the tokenizer, or each process that a test starts would import transformers."""
    shutil.copytree(saved_tokenizers, tmp_path / "cache" / saved_tokenizers.name)
    monkeypatch.setenv("HEADWAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def shards_written(monkeypatch):
    """The numbers of the shards that this process tokenizes."""
    numbers, write_shard = [], tokenizing.Job.write_shard

    def record(job, number, *arguments, **options):
        numbers.append(number)
        write_shard(job, number, *arguments, **options)

    monkeypatch.setattr(tokenizing.Job, "write_shard", record)
    return numbers


@pytest.fixture
def start_paused():
    started = []

    def start(at_example, *arguments):
        started.append(corpus.start("pausing", at_example, *arguments))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
