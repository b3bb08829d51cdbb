"""From files to batches. Importing this imports neither JAX nor transformers.

reading/      files to conversations and documents
formatting/   those to tokens, and which of them are trained
tokenizing    both, for one `shard` of a `store`, which is `cached` or `prepared`
rows          a store packed into rows, by `selection` and `packing`
batches       the rows of each step, by `order`
opening       all of that, from the settings
"""

from headway.data.batches import EvaluationData, TrainingData
from headway.data.formatting import Formatter
from headway.data.opening import open_evaluation, open_training, with_absolute_paths

__all__ = [
    "EvaluationData",
    "Formatter",
    "TrainingData",
    "open_evaluation",
    "open_training",
    "with_absolute_paths",
]
