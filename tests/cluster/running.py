"""A very small run, and watching the processes that train it."""

import concurrent.futures
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp

from tests.commands import settings

SMALL = settings(
    "model={width: 16, hidden: 16, encoder_layers: 1, decoder_layers: 1, moe_every: 1}",
    "model.routing.group_size=32",
    "data.batch_rows=8",
    "train={log_every: 1, checkpoint_every: 5, eval_every: 0}",
)


def train(workdir, steps):
    return "train", "--config=tiny", f"--workdir={workdir}", f"--steps={steps}", *SMALL


def finish(processes, status=0):
    """The output and the log of each process."""
    with concurrent.futures.ThreadPoolExecutor(len(processes)) as pool:
        outputs = list(pool.map(lambda process: process.communicate(timeout=600), processes))
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def await_steps(process, count):
    seen, watchdog = [], threading.Timer(300, process.kill)  # so that a deadlock fails the test
    watchdog.daemon = True
    watchdog.start()
    while sum(line.startswith("step ") for line in seen) < count:
        seen.append(process.stderr.readline())
        assert seen[-1], seen
    watchdog.cancel()


def saved_arrays(workdir, step):
    """A checkpoint in NumPy, read by Orbax alone."""
    reader, found = ocp.PyTreeCheckpointer(), {}
    for item in "weights", "optimizer":
        path = workdir / "checkpoints" / str(step) / item
        tree = reader.metadata(path).item_metadata.tree
        args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        found[item] = reader.restore(path, restore_args=args)
    return found
