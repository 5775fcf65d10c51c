"""The `gshard-moe` command. Each command is a module with `define(flags)` and `run(flags)`.

One that names positional `ARGUMENTS` gets them after its flags.

Commands import JAX only inside `run`, so that `--help` is quick and flags can configure it.
"""

import errno
import gc
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType

from gshard_moe.cli import interrupts
from gshard_moe.errors import RunError, Stopped, UserError, suggest

COMMANDS = (
    "train",
    "eval",
    "compare",
    "translate",
    "serve",
    "score",
    "plan",
    "doctor",
    "check",
    "clean",
    "prepare",
    "sweep",
    "scale",
    "distill",
    "resize",
    "import",
    "export",
    "report",
    "generate",
)
_NO_MEMORY = re.compile("out of memory|bad_alloc|failed to allocate", re.IGNORECASE)
_OUT_OF_MEMORY = (
    "Out of memory. For training, raise train.microbatches or set model.remat=true; for "
    "decoding, lower decode.batch_size. The same command resumes from the last checkpoint."
)


def main(argv: Sequence[str] | None = None) -> None:
    if not sys.stdout:  # the next file to be opened would take its place
        _fail(2, "Standard output is closed. Send it to a file, or to /dev/null.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a table may hold text that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupts.interruptible():
            _dispatch(sys.argv[1:] if argv is None else argv)
            sys.stdout.flush()
    except UserError as error:
        _fail(2, str(error))
    except RunError as error:
        _fail(1, str(error))
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            _fail(1, "The disk is full. Free some space, and run the same command.")
        if error.errno == errno.ENOMEM:
            _fail(1, _OUT_OF_MEMORY)
        if error.errno == errno.EBADF:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            _fail(2, "A standard stream is open in the wrong direction. Check the redirections.")
        if not error.filename:
            raise
        _fail(2, f"Cannot use {error.filename}: {error.strerror}. Choose another path.")
    except KeyboardInterrupt:
        print(interrupts.MESSAGE, file=sys.stderr)
        sys.exit(interrupts.STATUS)
    except Exception as error:  # XLA and TensorStore have their own kinds for a lack of memory
        if not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        _fail(1, _OUT_OF_MEMORY)


def _dispatch(argv: Sequence[str]) -> None:
    from gshard_moe.cli import flags, terminal  # only now can Ctrl-C be caught

    if not argv or argv[0] in flags.HELP:
        print("Usage: gshard-moe COMMAND [FLAGS]\n")
        for name in COMMANDS:
            print(f"  {name:<10} {(_module(name).__doc__ or '').splitlines()[0]}")
        print("\n`gshard-moe COMMAND --help` shows a command's flags.")
        return
    name, *arguments = argv
    if name not in COMMANDS:
        raise UserError(f"Unknown command '{name}'. {suggest(name, COMMANDS)}")
    command = _module(name)
    values = flags.Flags()
    command.define(values)
    if set(arguments) & set(flags.HELP):
        print(f"{command.__doc__}\nFlags:\n{flags.describe(values)}")
        return
    placed = flags.parse(values, arguments, getattr(command, "ARGUMENTS", ()))
    terminal.show_logs()
    # Imports and tracing make millions of objects that stay, and each collection visits them all.
    gc.set_threshold(100_000)
    from gshard_moe.storage.buckets import explaining_buckets

    with explaining_buckets():
        command.run(values, *placed)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"gshard_moe.cli.{name}")


def _fail(status: int, message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
