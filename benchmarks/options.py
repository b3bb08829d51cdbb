"""The command-line options that benchmarks share."""

import argparse

from benchmarks.peers.job import ROW_LENGTH, ROWS
from headway import native

SMOL_135M, SMOL_360M = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PRECISIONS = ("bfloat16", "float32")


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(
            f"python -m benchmarks.{module}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_count(self, flag: str, default: int | None, meaning: str) -> None:
        self.add_argument(
            flag, type=count, default=default, help=f"{meaning}; default: {default}" if default else meaning
        )

    def add_model(self) -> None:
        meaning = "a Hub id, a folder, or a config file to draw weights for"
        self.add_argument("--model", default=SMOL_135M, help=f"{meaning}; default: %(default)s")

    def add_precision(self) -> None:
        """The peers emulate bfloat16 where the processor lacks it, some at a hundredth of their speed."""
        default = "bfloat16" if native.instruction_set() == "avx512-bf16" else "float32"
        self.add_argument("--precision", choices=PRECISIONS, default=default, help="default: %(default)s")

    def add_data(self) -> None:
        self.add_argument("--data", help="chat data; default: generated word problems")
        self.add_count("--rows", ROWS, "rows in a step")

    def add_length(self) -> None:
        self.add_count("--length", ROW_LENGTH, "tokens in a row")

    def add_scoring(self) -> None:
        self.add_argument(
            "--no-scoring", dest="scoring", action="store_false", help="skip the held-out losses"
        )

    def add_settings(self) -> None:
        meaning = "a setting of Headway's, such as train.remat=full"
        self.add_argument(
            "--set", action="append", type=setting, default=[], metavar="KEY=VALUE", help=meaning
        )

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("it takes KEY=VALUE")
    return key, value
