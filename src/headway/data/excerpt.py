"""The first few conversations of the evaluation data, as batches. The rest of the files is not read."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import numpy as np

from headway.config.data import DataSettings
from headway.data import packing, showing
from headway.data.formatting import Formatter
from headway.data.rows import Batch, empty_batch, fill_slot
from headway.errors import InputError, Tell
from headway.hub import Source


class FirstExamples:
    """Stands in for `EvaluationData`."""

    def __init__(
        self, settings: DataSettings, tokenizer: Source, formatter: Formatter, limit: int, tell: Tell
    ) -> None:
        as_training = settings.model_copy(update={"train": settings.sources("eval")})
        with closing(
            showing.examples(as_training, tokenizer, formatter, tell, whole_documents=False)
        ) as every:
            self._examples = list(islice((each for each in every if not each.is_document), limit))
        if not self._examples:
            raise InputError("no example has a token to measure the loss on. The lines above say why.")
        self._seq_len = settings.seq_len
        self.examples = len(self._examples)
        self.target_tokens = sum(int(each.trained.sum()) for each in self._examples)
        self.largest_token = max(int(each.tokens.max()) for each in self._examples)

    def batches(self, batch_size: int, rows: range) -> Iterator[Batch]:
        plan = packing.best_fit(np.array([len(each.tokens) for each in self._examples]), self._seq_len)
        packed = np.split(plan.example, np.flatnonzero(plan.opens_row)[1:])
        for first in range(0, len(packed), batch_size):
            batch = empty_batch(len(rows), self._seq_len)
            for slot, row in enumerate(packed[first + rows.start : first + rows.stop]):
                examples = (self._examples[index] for index in row)
                fill_slot(batch, slot, ((each.tokens, each.trained, len(each.tokens)) for each in examples))
            yield batch
