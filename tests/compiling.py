"""Most programs in tests run only once or twice, so it pays to compile them quickly."""

import importlib.metadata
import os

QUICK = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
}
# XLA's older code generator takes half the time. A later XLA would abort on the flag.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )


def as_for_users():
    """The environment for a process that compiles with the defaults."""
    return {name: value for name, value in os.environ.items() if name not in QUICK}


def sharing_steps(compile):
    """Wraps `TrainStep.compile`, so that runs with the same step trace it only once."""
    compiled = {}

    def shared(step, *frozen):
        config = step.config
        if (
            step.mesh.size > 1
            or config.train.objective != "cross_entropy"
            or config.model.routing.router != "top_k"
        ):
            return compile(step, *frozen)
        unread = {"log_every", "checkpoint_every", "keep_checkpoints", "patience"}
        unread |= {"eval_every", "eval_sentences", "steps", "time", "epochs", "plans"}
        of_rate = {"learning_rate", "schedule", "warmup_steps", "decay_share"}
        train = dict.fromkeys(unread, True) | {"optimizer": of_rate}
        settings = config.model_dump_json(exclude={"train": train, "data": True, "decode": True})
        key = (
            settings,
            step.vocab,
            config.data.batch_rows,
            step.batch_shape.shape,
            str(step.kernels()),
        )
        if key not in compiled:
            compiled[key] = compile(step, *frozen)
        return compiled[key]

    return shared
