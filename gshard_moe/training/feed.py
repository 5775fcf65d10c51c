"""Batches on their way to the devices. Each process loads only the rows that its devices hold."""

from collections.abc import Iterator

import grain
import jax
import numpy as np

from gshard_moe.data.batching.batches import TrainingRows
from gshard_moe.training.step import Arrays, TrainStep

_PREFETCH = 4


def feed(rows: TrainingRows, program: TrainStep, seen: int, steps: int) -> Iterator[Arrays]:
    """The next `steps` batches after `seen` rows, loaded ahead in a thread."""
    shape, sharding = program.batch_shape.shape, program.batch_shape.sharding
    held_B = np.zeros(shape[1], bool)
    for index in sharding.addressable_devices_indices_map(shape).values():
        held_B[index[1]] = True
    row_AB = program.row_AB[:, held_B]

    def load(number: int) -> Arrays:
        offset = seen + number * program.config.data.batch_rows
        return {
            name: jax.make_array_from_process_local_data(sharding, array, shape)
            for name, array in rows.load(np.where(row_AB < 0, -1, offset + row_AB)).items()
        }

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCH)
    return iter(grain.MapDataset.range(steps).map(load).to_iter_dataset(options))
