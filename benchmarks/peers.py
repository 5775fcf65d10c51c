"""PyTorch's contenders, eager or compiled. Calling one runs it once and waits for the result."""

import os
from collections.abc import Callable

import torch

from gshard_moe.config import Config
from mixtral import GroupedLayer
from nllb import nllb, nllb_layer
from shapes import random_activations, random_rows

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_flush_denormal(True)  # as XLA does
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # likewise
torch._dynamo.config.recompile_limit = 64  # beyond it, a function silently stays eager

LAYERS = {"grouped_mm": GroupedLayer, "nllb": nllb_layer}


class PeerStep:
    """NLLB-MoE's training step. It is spared label smoothing, the router's losses and masks."""

    def __init__(self, config: Config, compiled: bool) -> None:
        self._dtype = config.model.dtype
        self._settings = config.train.optimizer
        self._model = on_device(nllb, config).train()
        self._forward = _compile(self._model) if compiled else self._model
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(), self._settings.learning_rate, fused=True
        )
        rows_B2L = torch.tensor(random_rows(config), device=DEVICE)
        self._source_BL, self._target_BL = rows_B2L.transpose(0, 1).contiguous()

    def __call__(self) -> None:
        self._backward()
        weights = self._model.parameters()
        torch.nn.utils.clip_grad_norm_(weights, self._settings.clip_norm, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        _finish()

    def warm_up(self) -> None:
        """Compiles, without making the optimizer's moments."""
        self._backward()
        self._optimizer.zero_grad()

    def _backward(self) -> None:
        with _autocast(self._dtype):
            inputs = {"input_ids": self._source_BL, "labels": self._target_BL}
            loss = self._forward(**inputs, use_cache=False).loss
        loss.backward()


class PeerLayer:
    """The gradients of one of `LAYERS`, for its weights and its input."""

    def __init__(self, name: str, config: Config, compiled: bool) -> None:
        self._dtype = config.model.dtype
        self._layer = on_device(LAYERS[name], config)
        for weight in self._layer.parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
            else:
                torch.nn.init.zeros_(weight)
        x_BLM = torch.tensor(random_activations(config), device=DEVICE)
        self._x_BLM = x_BLM.to(getattr(torch, self._dtype)).requires_grad_()
        self._forward = _compile(self._loss) if compiled else self._loss

    def __call__(self) -> None:
        with _autocast(self._dtype):
            loss = self._forward(self._x_BLM)
        loss.backward()
        self._layer.zero_grad()
        self._x_BLM.grad = None
        _finish()

    def warm_up(self) -> None:
        self()

    def _loss(self, x_BLM: torch.Tensor) -> torch.Tensor:
        y_BLM = self._layer(x_BLM)
        return (y_BLM * y_BLM).sum()


def product(size: int, dtype: str) -> Callable[[], None]:
    left, right, out = torch.randn(3, size, size, dtype=getattr(torch, dtype), device=DEVICE)

    def run() -> None:
        torch.mm(left, right, out=out)
        _finish()

    return run


def on_device(build: Callable[[Config], torch.nn.Module], config: Config) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return build(config)


def _autocast(dtype: str) -> torch.autocast:
    """Weights stay in float32, as ours do."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16")


def _compile(function: Callable) -> Callable:
    """Only the uncompiled expert loop has shapes that change, and static code is the fastest."""
    return torch.compile(function, dynamic=False)


def _finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
