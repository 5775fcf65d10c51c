"""Looking into run folders, in this process."""

import contextlib
import io
import tempfile
import types

import jax
import numpy as np
from flax import nnx

from gshard_moe.cli import main
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.preparation.rows import new_vocabulary, open_corpus, with_rows
from gshard_moe.runs.checkpoints import CheckpointWriter
from gshard_moe.runs.claiming import claiming, new_run
from gshard_moe.runs.model import TrainedModel
from gshard_moe.sharding.placement import dotted


def call(*arguments):
    """A command, without the seconds that a new process takes."""
    main(_last_of_each([str(argument) for argument in arguments]))


def in_process(*arguments, cwd=".", input=None):
    """As `call`, and returns what was printed, as `command` does."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        contextlib.chdir(cwd),
        tempfile.NamedTemporaryFile("w", encoding="utf-8") as file,
    ):
        print(input, end="", file=file, flush=True)
        call(*arguments, *([] if input is None else [f"--input={file.name}"]))
    return types.SimpleNamespace(stdout=stdout.buffer.getvalue().decode(), stderr=stderr.getvalue())


def _last_of_each(arguments):
    """So that a test can replace one of its usual flags by adding it again."""
    names = [argument.partition("=")[0] for argument in arguments]
    return [
        argument
        for i, (argument, name) in enumerate(zip(arguments, names, strict=True))
        if name in ("--set", "--plugin") or not name.startswith("--") or name not in names[i + 1 :]
    ]


def store(model, folder):
    """As a run folder of its own."""
    contents = model.config, model.vocabulary, model.directions, {"command": "export"}
    with (
        claiming(folder) as path,
        new_run(path, *contents) as checkpoints,
        contextlib.closing(CheckpointWriter(checkpoints, 1)) as writer,
    ):
        writer.save(0, model.vocabulary.digest, weights=model.weights)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def by_name(tree):
    return {dotted(path): np.array(x) for path, x in jax.tree.leaves_with_path(tree)}


def weights(folder, step="latest"):
    return by_name(TrainedModel.load(folder, step).weights)


def training_rows(config, vocabulary=None):
    corpus = open_corpus(config.data)
    vocabulary = vocabulary or new_vocabulary(corpus)
    return TrainingRows(config, with_rows(corpus, vocabulary, {}), vocabulary)


def log_probabilities(folder):
    """Of every next token, at the real positions of some training rows."""
    stored = TrainedModel.load(folder)
    batch = training_rows(stored.config, stored.vocabulary).load(np.arange(16))

    @jax.jit
    def logits(weights):
        model = nnx.merge(stored.graph, weights)
        return jax.nn.log_softmax(model.embedding.logits(model(batch)[0]))

    found = np.array(logits(jax.device_get(stored.weights)))
    return found[batch["target_segment"] > 0][:, : stored.vocabulary.target.size]
