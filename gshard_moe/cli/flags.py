"""Flags that several commands share, and parsing."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

import gshard_moe
from gshard_moe.errors import UserError, suggest
from gshard_moe.plugins import load_plugin

if TYPE_CHECKING:
    from gshard_moe.config import Config

Flags = flags.FlagValues

HELP = ("--help", "-h", "-help", "--helpfull")
# Flags that are short for a `--set`.
_CONFIG_KEYS = {
    "steps": "train.steps",
    "num_experts": "model.num_experts",
    "beam_size": "decode.beam_size",
    "batch_size": "decode.batch_size",
    "length_penalty": "decode.length_penalty",
    "max_length": "decode.max_length",
}
# These set the key of `decode` with the same name.
_DECODE_FLAGS = (
    *("precision", "split_sentences", "keep_symbols", "no_repeat_ngram", "repetition_penalty"),
    *("temperature", "top_k", "top_p", "seed", "verbatim", "mbr", "mbr_metric"),
)


class _Number(flags.ArgumentParser):
    """Reads a number as a config does."""

    def __init__(self, name: str, kind: type, least: int) -> None:
        self._name, self._kind, self._least = name, kind, least

    def parse(self, argument: str) -> Any:
        from gshard_moe.config.parsing import parse_number

        try:
            return parse_number(argument, self._kind, self._least)
        except ValueError as error:
            key = f" ({_CONFIG_KEYS[self._name]})" if self._name in _CONFIG_KEYS else ""
            raise _BadNumber(f"Bad --{self._name}={argument}{key}: {error}.") from None


class _BadNumber(Exception):
    """Not a ValueError, because absl would reword that."""


def text(values: Flags, name: str, help: str, default: str | None = None) -> None:
    flags.DEFINE_string(name, default, help, flag_values=values)


def number(values: Flags, name: str, help: str, least: int = 1) -> None:
    parser = _Number(name, int, least)
    flags.DEFINE(parser, name, None, help, values, flags.ArgumentSerializer())


def real(values: Flags, name: str, help: str) -> None:
    flags.DEFINE(_Number(name, float, 0), name, None, help, values, flags.ArgumentSerializer())


def switch(values: Flags, name: str, help: str, default: bool = False) -> None:
    flags.DEFINE_bool(name, default, help, flag_values=values)


def define_changes(values: Flags) -> None:
    """The flags that every command has."""
    help = "KEY=VALUE: overrides a key of the config. May be repeated."
    flags.DEFINE_multi_string("set", [], help, flag_values=values)
    help = "A Python file that registers routers, objectives, readers or metrics. May be repeated."
    flags.DEFINE_multi_string("plugin", [], help, flag_values=values)


def load_plugins(values: Flags) -> None:
    """Call it once JAX is configured, as a plug-in may use the devices."""
    for path in values.plugin:
        load_plugin(path)


def define_config(values: Flags) -> None:
    text(values, "config", "A YAML file or a preset.")
    number(values, "num_experts", "Experts in each MoE layer; 1 is the dense model.")
    define_changes(values)


def define_scheduler(values: Flags) -> None:
    text(values, "scheduler", "A Dask cluster, as in tcp://head:8786. By default, this machine.")


def define_mesh(values: Flags) -> None:
    text(values, "mesh", "Axis sizes, as in data=2,expert=4. By default one is chosen.")


def define_devices(values: Flags) -> None:
    define_mesh(values)
    define_processes(values)


def define_processes(values: Flags) -> None:
    number(values, "cpu_devices", "Run on this many virtual CPU devices in this process.")
    text(values, "coordinator", "HOST:PORT of process 0. Most launchers make it unnecessary.")
    number(values, "num_processes", "How many there are, with --coordinator or on Kubernetes.")
    number(values, "process_id", "With --coordinator: which one this is, from 0.", least=0)


def define_decoding(values: Flags) -> None:
    text(values, "workdir", "The run folder.")
    number(values, "beam_size", "Hypotheses kept at each step.")
    number(values, "batch_size", "Sentences decoded at once. It does not change the result.")
    real(values, "length_penalty", "Larger values favour longer outputs.")
    number(values, "max_length", "Most tokens in an output; by default twice the input's, plus 16.")
    define_mbr(values)
    define_precision(values)
    define_changes(values)
    define_devices(values)


def define_mbr(values: Flags) -> None:
    number(values, "mbr", "Draw this many samples, and keep the one that agrees best.", least=2)
    text(values, "mbr_metric", "The metric by which they agree. By default, chrf.")


def define_additions(values: Flags) -> None:
    text(values, "glossary", "A table of terms to use, with the languages in its header.")
    help = "Another run with the same vocabulary, to decode together with. May be repeated."
    flags.DEFINE_multi_string("ensemble", [], help, flag_values=values)


def define_sampling(values: Flags) -> None:
    number(values, "no_repeat_ngram", "Never write this many tokens in a row twice.", least=0)
    real(values, "repetition_penalty", "Above 1, tokens already written become less likely.")
    real(values, "temperature", "Sample at this temperature. 1 follows the model, and 0 is greedy.")
    number(values, "top_k", "Sample from only this many of the likeliest tokens.")
    real(values, "top_p", "Sample from the likeliest tokens that hold this share of the mass.")
    number(values, "seed", "The same seed gives the same samples. By default, 0.", least=0)


def define_precision(values: Flags) -> None:
    text(values, "precision", "float32, bfloat16 or int8. By default float32, or as exported.")


def define_direction(values: Flags) -> None:
    text(values, "source_lang", "Checked against the model's languages, and told to its router.")
    text(values, "target_lang", "Needed if the model has several.")
    text(values, "tag", "A source tag that the model was trained with, to put before each line.")


def define_split(values: Flags) -> None:
    text(values, "split", "dev, test, or the name of one test set.", "test")


def define_scoring(values: Flags) -> None:
    define_split(values)
    text(values, "spbleu_model", "A SentencePiece model, with which to give spBLEU too.")
    switch(values, "json", "Print JSON in place of tables.")


def define_conversion(values: Flags) -> None:
    text(values, "workdir", "The run folder to read. It is not changed.")
    text(values, "step", "latest, best or a number.", "latest")
    text(values, "output", "A new folder to write.")
    define_changes(values)
    define_devices(values)


def items(values: Flags, name: str) -> list[str]:
    """The distinct parts of a flag such as `de,fr`."""
    parts = (part.strip() for part in (values[name].value or "").split(","))
    return list(dict.fromkeys(filter(None, parts)))


def expert_counts(values: Flags) -> set[int]:
    """Those that `--num_experts` lists. Beside any others, 1 stands for the dense model."""
    from gshard_moe.config.parsing import parse_number

    try:
        return {parse_number(item, int, 1) for item in items(values, "num_experts")}
    except ValueError:
        raise UserError(
            f"--num_experts lists counts of 2 or more, as in 8,32; got '{values.num_experts}'."
        ) from None


def required(values: Flags, name: str) -> str:
    if not values[name].value:
        raise UserError(f"--{name} is required. {values[name].help}")
    return str(values[name].value)


def overrides(values: Flags, decoding: Sequence[str] = _DECODE_FLAGS) -> list[str]:
    """`--set`, and the flags that stand for one key in it."""
    numbers = (name for name in _CONFIG_KEYS if name in values)
    given = [name for name in numbers if isinstance(values[name].value, int | float)]
    changes = [*values.set, *(f"{_CONFIG_KEYS[name]}={values[name].value}" for name in given)]
    given = [name for name in decoding if name in values and values[name].present]
    if "mbr_metric" in values and values.mbr_metric and not values.mbr:
        raise UserError("--mbr_metric chooses among samples. Give their number as --mbr.")
    return changes + [f"decode.{name}={values[name].value}" for name in given]


def config(values: Flags) -> "Config":
    """The config that `--config` names; with `--init_from`, as fine-tuning would read it."""
    if not values.init_from:
        return gshard_moe.load_config(required(values, "config"), overrides(values))
    return gshard_moe.load_run_config(values.config, overrides(values), init_from=values.init_from)


def parse(values: Flags, arguments: Sequence[str], names: Sequence[str] = ()) -> list[str]:
    """Returns the arguments among the flags: none, or else at least one for each of `names`."""
    try:
        _, *rest = values(["gshard-moe", *arguments])
    except flags.UnrecognizedFlagError as error:
        hint = suggest(f"--{error.flagname}", (f"--{name}" for name in values))
        raise UserError(f"Unknown flag --{error.flagname}. {hint}") from None
    except _BadNumber as error:
        raise UserError(str(error)) from None
    except flags.Error as error:
        raise UserError(f"Bad {error}.") from None
    for name in values:
        if values[name].present > 1 and not isinstance(values[name], flags.MultiFlag):
            raise UserError(f"--{name} is given more than once. Keep one.")
    if rest and not names:
        raise UserError(f"Unexpected argument '{rest[0]}'. Write flags as --name=value.")
    if len(rest) < len(names):
        given = f"got {len(rest)}" + (f": {' '.join(rest)}" if rest else "")
        raise UserError(f"Give at least {' '.join(names)}; {given}. See --help.")
    flags.FLAGS.mark_as_parsed()  # libraries read their own flags' defaults from there
    return rest


def describe(values: Flags) -> str:
    lines = []
    for name in values:
        flag = values[name]
        help = flag.help.split(";\n")[0] + (f" Default: {flag.default}." if flag.default else "")
        lines.append(textwrap.fill(f"  --{name:<15} {help}", 100, subsequent_indent=" " * 20))
    return "\n".join(lines)
