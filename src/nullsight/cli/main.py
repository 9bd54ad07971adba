"""`nullsight`. Exit status: 0 done, 1 a gate, a replay or a repair failed, 2 bad input, 3 a crash."""

import atexit
import gc
import sys
import traceback

import typer

from nullsight.cli.audit import audit, demo
from nullsight.cli.compare import compare
from nullsight.cli.concepts import concepts
from nullsight.cli.crosscheck import crosscheck
from nullsight.cli.options import with_option_groups
from nullsight.cli.repair import repair
from nullsight.cli.reproduce import reproduce
from nullsight.cli.verify import verify
from nullsight.errors import InputError, printable

app = typer.Typer(
    help="Find out whether a model's explanations can be forged.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, audit, compare, crosscheck, repair, concepts, verify, reproduce):
    app.command()(with_option_groups(command))


def main() -> None:
    # Torch and scikit-learn bring a million objects that live to the end. Sifting them again and again takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app()
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        # Python's own status for this is 1, which would read as a failed gate.
        traceback.print_exc()
        sys.exit(3)
