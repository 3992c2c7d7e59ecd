"""The `strata-tiers` command."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Sequence

import click

from ..errors import StrataError
from .chat import chat
from .directory import prune, rm, verify
from .doctor import doctor
from .keeping import export, import_, pin, unpin
from .listing import ls, show, stats
from .replay import replay
from .run import run
from .serve import serve
from .stress import stress

_FAILED = 1
_INTERRUPTED = 130  # As a shell reports Ctrl-C.


@click.group(
    commands=[
        serve,
        run,
        chat,
        ls,
        show,
        stats,
        doctor,
        verify,
        prune,
        rm,
        pin,
        unpin,
        export,
        import_,
        replay,
        stress,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="strata-tiers")
def commands() -> None:
    """A KV cache for LLM engines in three tiers: VRAM, pinned RAM and NVMe."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. An error goes to stderr, and with `--json` to stdout as well."""
    arguments = sys.argv[1:] if arguments is None else arguments
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        return commands.main(arguments, "strata-tiers", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        message = error.format_message()
        code = error.exit_code
    except click.Abort:
        message = "interrupted"
        code = _INTERRUPTED
        print(f"Error: {message}", file=sys.stderr)
    except (StrataError, OSError) as error:
        message = str(error)
        code = _FAILED
        print(f"Error: {message}", file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps({"error": message}))
    return code
