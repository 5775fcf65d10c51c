"""What a user sees of a run folder. `make.py` asks the release, and the tests ask today's code.

Only commands and public names are used, as nothing else is common to both.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax

import gshard_moe
from gshard_moe.cli import main
from tests.commands import metrics, settings

RELEASE = "c5eb914"
STORED = Path(__file__).parent / RELEASE

_MORE_STEPS = 3
_METRICS = ("step", "loss", "grad_norm", "learning_rate", "dropped_fraction", "max_load")
_LANGUAGES = {"adamw": ("de", "en"), "muon": ("en", "fr"), "export": ("de", "en")}
_NEW_EXPERTS = {"adamw": 2, "muon": 8, "adafactor": 2, "export": 4}


def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([str(argument) for argument in arguments])
    return printed.getvalue()


def decode(run, folder):
    if run == "adafactor":
        return gshard_moe.Generator.load(folder).generate("the", samples=8, top_p=0.9, seed=1)
    source, target = _LANGUAGES[run]
    sentences = (folder.parent / "text" / f"test.{source}").read_text("utf-8").splitlines()
    found = gshard_moe.Translator.load(folder).nbest(sentences, 2, target)
    return [[hypothesis._asdict() for hypothesis in hypotheses] for hypotheses in found]


def score(run, folder):
    """Of every checkpoint."""
    summaries = json.loads(output("eval", f"--workdir={folder}", "--step=all", "--json"))
    keys = ("loss", "bits_per_byte", "tokens") if run == "adafactor" else ("mean_bleu", "mean_chrf")
    return [{key: summary[key] for key in ("step", *keys)} for summary in summaries]


def resume(run, folder):
    """The first new loss shows the weights, and the later ones the optimizer's state too."""
    last = max(int(path.name) for path in (folder / "checkpoints").iterdir())
    overrides = settings("train.log_every=1", "train.eval_every=0", "train.keep_checkpoints=2")
    output("train", f"--workdir={folder}", f"--steps={last + _MORE_STEPS}", *overrides)
    return [{key: line[key] for key in _METRICS if key in line} for line in metrics(folder)]


def resume_and_score(run, folder):
    """The folder then holds a checkpoint of the release beside a new one."""
    return {"metrics": resume(run, folder), "scores": score(run, folder)}


def resize(run, folder):
    resized = folder.with_name("resized")
    flags = [f"--workdir={folder}", f"--output={resized}", f"--num_experts={_NEW_EXPERTS[run]}"]
    output("resize", *flags)
    return (score if run == "adafactor" else decode)(run, resized)


ACTIONS = {action.__name__: action for action in (decode, resume_and_score, resize)}


def observe(run, action):
    """Works on a copy, so the stored folder stays as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in (run, "text"):
            shutil.copytree(STORED / name, Path(scratch, name))
        return ACTIONS[action](run, Path(scratch, run))


# The tests' own process has 8 devices, so they start this one for a single device.
if __name__ == "__main__":
    assert jax.device_count() == 1
    json.dump({action: observe(sys.argv[1], action) for action in sys.argv[2:]}, sys.stdout)
