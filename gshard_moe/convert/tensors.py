"""Reading a public checkpoint's tensors one at a time, from safetensors or PyTorch's pickles."""

import contextlib
import functools
import importlib.util
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
import safetensors

from gshard_moe.convert.model_files import ModelFiles
from gshard_moe.data.files.stand_ins import refuse_stand_in
from gshard_moe.errors import UserError

SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Tensors:
    def __init__(self, files: ModelFiles) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._bfloat16: set[str] = set()  # by their names in the files
        self._places: dict[str, tuple[Path, str]] = {}  # the file, and the name in it
        self._is_pickled, names = _shards(files)
        self._unpickled = functools.lru_cache(1)(_unpickled)
        if self._is_pickled and not importlib.util.find_spec("torch"):
            raise UserError(
                f"{files.name} has only pickled weights, which need PyTorch. Install it: "
                "pip install 'gshard-moe[torch]'"
            )
        for path in map(files.path, names):
            with _explaining(path):
                shapes = self._shapes_in(path)
            self.shapes |= shapes
            self._places |= {name: (path, name) for name in shapes}

    def add_prefix(self, prefix: str) -> None:
        self.shapes = {prefix + name: shape for name, shape in self.shapes.items()}
        self._places = {prefix + name: place for name, place in self._places.items()}

    def is_bfloat16(self, name: str) -> bool:
        return self._places[name][1] in self._bfloat16

    def read(self, name: str) -> np.ndarray:
        """The tensor with this name, in float32."""
        path, name = self._places[name]
        with _explaining(path):
            if self._is_pickled:
                return self._unpickled(path)[name].detach().float().numpy()
            # Opened anew each time, so that the pages of earlier tensors are let go.
            with safetensors.safe_open(path, "numpy") as file:
                return file.get_tensor(name).astype(np.float32, copy=False)

    def _shapes_in(self, path: Path) -> dict[str, tuple[int, ...]]:
        with path.open("rb") as start:
            refuse_stand_in(str(path), start.read(8192))
        if self._is_pickled:
            tensors = self._unpickled(path)
            quantised = [name for name, x in tensors.items() if not x.is_floating_point()]
            shapes = {name: tuple(x.shape) for name, x in tensors.items()}
            self._bfloat16 |= {k for k, x in tensors.items() if str(x.dtype) == "torch.bfloat16"}
        else:
            with safetensors.safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                quantised = [name for name, x in slices.items() if x.get_dtype() not in _FLOATS]
                shapes = {name: tuple(x.get_shape()) for name, x in slices.items()}
                self._bfloat16 |= {name for name, x in slices.items() if x.get_dtype() == "BF16"}
        if quantised:
            raise UserError(f"The tensor {quantised[0]} is quantised. Import the original model.")
        return shapes


def _shards(files: ModelFiles) -> tuple[bool, list[str]]:
    """Whether they are pickled, and their names."""
    for name in SAFETENSORS, _PICKLE:
        if name in files:
            return name == _PICKLE, [name]
        if (index := f"{name}.index.json") in files:
            places = files.json(index).get("weight_map")
            if not isinstance(places, dict):
                raise UserError(f"{index} has no weight_map.")
            return name == _PICKLE, sorted(set(map(str, places.values())))
    raise UserError(f"{files.name} has no weights: neither {SAFETENSORS} nor {_PICKLE}.")


def _unpickled(path: Path) -> Mapping[str, Any]:
    import torch

    # Only the newer of PyTorch's formats can be mapped, and not read whole.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # both libraries raise many kinds
        reason = str(error).partition(". ")[0].partition("\n")[0]
        raise UserError(f"{path} is damaged, or holds more than tensors: {reason}.") from None
