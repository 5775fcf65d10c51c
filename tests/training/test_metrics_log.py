import struct

from etils import epath
from tensorboardX.proto.event_pb2 import Event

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

    records = next((tmp_path / "tensorboard").iterdir()).read_bytes()
    while records:
        [size] = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
    assert (event.step, [(v.tag, v.simple_value) for v in event.summary.value]) == (
        2,
        [("loss", 0.5)],
    )
