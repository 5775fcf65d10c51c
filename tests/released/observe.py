"""What a user sees of a stored folder. `make.py` asks a release, and the tests ask today's code.

Only commands and public names are used, as nothing else is common to both.
"""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

import gshard_moe
from gshard_moe.cli import main
from tests.commands import metrics, settings

HERE = Path(__file__).parent
FIRST = HERE / "c5eb914"  # what the first release stored
PLACE = "/stored"  # stands for the folder in which a release made its runs

_TEXT = "data={train: 'text/train.{lang}', dev: 'text/dev.{lang}', test: 'text/test.{lang}'}"
_SMALL = [
    "--config=tiny",
    *settings(
        _TEXT,
        "model={width: 8, hidden: 20, encoder_layers: 1, decoder_layers: 1, moe_every: 1}",
        "model={num_experts: 4, routing: {group_size: 48}}",
        "data={directions: [de-en], vocab: {size: 340}, row_length: 48, batch_rows: 16}",
        "train={log_every: 100, eval_every: 200, keep_checkpoints: 1}",
        "train.optimizer.schedule=rsqrt",
    ),
]
_TUNING = settings(_TEXT, "data.directions=[de-en, de-fr]", "data.vocab.size=350")
# How ffb4b15 made each folder, in order.
COMMANDS = {
    "teacher": ["train", *_SMALL],
    "int8": ["export", "--workdir=teacher", "--precision=int8"],
    "imported": ["import", "--source=t5", *settings("data={row_length: 48, batch_rows: 8}")],
    "tuned": ["train", "--init_from=teacher", *_TUNING],
    "student": ["distill", "--teacher=teacher"],
    "translations": ["distill", "--teacher=teacher", "--method=translations"],
    "sweep": ["sweep", *_SMALL, "--num_experts=4", "--equal=time", "--json"],
}
STEPS, _MORE_STEPS = 200, 3

_METRICS = ("step", "loss", "grad_norm", "learning_rate", "dropped_fraction", "max_load")
_LANGUAGES = {"muon": ("en", "fr"), "imported": ("en", "de"), "tuned": ("de", "fr")}
# The first release gave empty translations with this run, which the defaults no longer allow.
_AS_THEN = {"muon": ["decode.verbatim=true"]}
_NEW_EXPERTS = {"adamw": 2, "muon": 8, "adafactor": 2, "export": 4}


def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([str(argument) for argument in arguments])
    return printed.getvalue()


def repeat(run, *flags, steps=STEPS):
    """The command that made a folder."""
    command = COMMANDS[run]
    if command[0] in ("export", "import"):
        return output(*command, f"--output={run}")
    return output(*command, f"--workdir={run}", f"--steps={steps}", *flags)


def decode(run, folder=None):
    folder = folder or ("sweep/e4" if run == "sweep" else run)
    if run == "adafactor":
        return gshard_moe.Generator.load(folder).generate("the", samples=8, top_p=0.9, seed=1)
    source, target = _LANGUAGES.get(run, ("de", "en"))
    sentences = Path(f"text/test.{source}").read_text("utf-8").splitlines()
    found = gshard_moe.Translator.load(folder, overrides=_AS_THEN.get(run, ())).nbest(
        sentences, 2, target, source
    )
    return [[hypothesis._asdict() for hypothesis in hypotheses] for hypotheses in found]


def score(run, folder=None):
    """Of every checkpoint."""
    summaries = json.loads(
        output(
            "eval",
            f"--workdir={folder or run}",
            "--step=all",
            "--json",
            *settings(*_AS_THEN.get(run, ())),
        )
    )
    keys = ("loss", "bits_per_byte", "tokens") if run == "adafactor" else ("mean_bleu", "mean_chrf")
    return [{key: summary[key] for key in ("step", *keys)} for summary in summaries]


def logged(folder):
    return [{key: line[key] for key in _METRICS if key in line} for line in metrics(Path(folder))]


def resume(run):
    """The first new loss shows the weights, and the later ones the optimizer's state too."""
    flags = settings("train.log_every=1", "train.eval_every=0", "train.keep_checkpoints=2")
    if run == "sweep":
        summary = json.loads(repeat(run, *flags, steps=STEPS + _MORE_STEPS))
        return [[logged(own["workdir"]), own["mean_bleu"]] for own in summary["runs"]]
    if run in ("tuned", "student", "translations"):
        repeat(run, *flags, steps=STEPS + _MORE_STEPS)
        return logged(run)
    if run == "imported":
        flags += settings(_TEXT)
    last = max(int(path.name) for path in Path(run, "checkpoints").iterdir())
    output("train", f"--workdir={run}", f"--steps={last + _MORE_STEPS}", *flags)
    return logged(run)


def resume_and_score(run):
    """The folder then holds a checkpoint of the release beside a new one."""
    return {"metrics": resume(run), "scores": score(run)}


def resize(run):
    output("resize", f"--workdir={run}", "--output=resized", f"--num_experts={_NEW_EXPERTS[run]}")
    return (score if run == "adafactor" else decode)(run, "resized")


ACTIONS = {action.__name__: action for action in (decode, resume, resume_and_score, resize)}


def replace_path(folder, old, new):
    for path in folder.rglob("*"):
        if path.suffix in (".yaml", ".json", ".jsonl", ".txt", ".html"):
            path.write_bytes(path.read_bytes().replace(str(old).encode(), str(new).encode()))


@contextlib.contextmanager
def in_copy(release):
    """Of its folders, as if they had been made there."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(HERE / release, Path(scratch, release).resolve())
        replace_path(copy, PLACE, copy)
        with contextlib.chdir(copy):
            yield copy


def observe(release, run, action):
    with in_copy(release):
        return ACTIONS[action](run)
