"""Options of the GPU compiler."""


def gpu_options() -> dict[str, str | bool | int]:
    return {"xla_gpu_enable_triton_gemm": False}
