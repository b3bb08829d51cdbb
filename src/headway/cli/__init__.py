"""The `headway` command: parse, call, print."""

import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from headway.cli import data, goodput, model
from headway.cli.commands import doctor, export, train
from headway.cli.inference import evaluate, generate
from headway.cli.plan import plan
from headway.cli.report import report
from headway.cli.status import show_status
from headway.cli.supervise import supervise
from headway.errors import HeadwayError, InputError, tell
from headway.frameworks import JAX_PACKAGES, needs_jax

app = App(
    name="headway",
    help="Train and fine-tune Hugging Face language models with JAX.",
    # Importing a Markdown renderer would take a quarter of the time of `--help`.
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
app.command(train)
app.command(supervise)
app.command(evaluate, name="eval")
app.command(generate)
app.command(export)
app.command(plan)
app.command(show_status, name="status")
app.command(report)
app.command(doctor)
app.command(data.app)
app.command(goodput.app)
app.command(model.app)


def run(arguments: Sequence[str]) -> int:
    """Carry out one command and return its exit status."""
    try:
        status = app(list(arguments), exit_on_error=False, print_error=False, result_action="return_value")
    except CycloptsError as error:
        tell(f"error: {error} See `headway --help`.")
        return InputError.exit_status
    except HeadwayError as error:
        tell(f"error: {error}")
        return error.exit_status
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in JAX_PACKAGES:
            raise
        tell(f"error: {needs_jax('this command', package)}")
        return HeadwayError.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
            raise
        tell(
            f"error: {error.filename or 'a file'}: {error.strerror}. Put that right, then repeat the command."
        )
        return HeadwayError.exit_status
    return status or 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character.
    status = run(sys.argv[1:])
    if status:
        # An orderly exit would wait for a compilation in progress, and for peers that are stuck.
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)
    gc.freeze()  # The interpreter would look through every object for garbage as it leaves.
