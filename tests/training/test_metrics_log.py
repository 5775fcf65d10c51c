from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gshard_moe.runs.record import read_metrics
from gshard_moe.training.metrics_log import MetricsLog


def test_after_a_crash_each_step_appears_once(tmp_path, storage):
    folder = epath.Path(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3, "lo')
    log = MetricsLog(folder, 1)
    log.write(2, {"loss": 0.5})
    log.write(2, {"grad_norm": float("nan")})
    log.flush()
    assert read_metrics(folder) == [{"step": 1}, {"step": 2, "loss": 0.5, "grad_norm": None}]
    log.close()


def test_tensorboard_reads_the_events_and_forgets_those_after_a_restart(tmp_path):
    for start, steps in (0, [100, 200, 300]), (200, [250]):
        log = MetricsLog(epath.Path(tmp_path), start)
        for step in steps:
            log.write(step, {"loss/é" + 200 * "x": step / 8, "grad_norm": float("nan")})
        log.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    [name] = events.Tags()["scalars"]
    assert name == "loss/é" + 200 * "x"
    assert [(e.step, e.value) for e in events.Scalars(name)] == [
        (n, n / 8) for n in (100, 200, 250)
    ]
