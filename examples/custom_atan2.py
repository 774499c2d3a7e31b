"""An op of your own: atan2 as a custom kernel, with source for three back ends, NumPy for the rest, and a gradient."""

import numpy as np

from tinsmith import CustomKernel, Tensor, TinyJit

SOURCE = {
    "CPU": """
        #include <math.h>
        void angle(float *out, const float *y, const float *x, long long count) {
          for (long long i = 0; i < count; i++) out[i] = atan2f(y[i], x[i]);
        }""",
    # A GPU runs one thread for each element of the first tensor.
    "CUDA": """
        extern "C" __global__ void angle(float *out, const float *y, const float *x, long long count) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          out[i] = atan2f(y[i], x[i]);
        }""",
    "CL": """
        kernel void angle(global float *out, global const float *y, global const float *x, long count) {
          size_t i = get_global_id(0);
          out[i] = atan2(y[i], x[i]);
        }""",
}


def on_host(out: np.ndarray, y: np.ndarray, x: np.ndarray, count: int) -> None:
    np.arctan2(y, x, out=out)


def gradient(grad: Tensor, out: Tensor, y: Tensor, x: Tensor, count: Tensor, result: Tensor) -> list[Tensor | None]:
    scale = grad / (y * y + x * x)
    return [None, scale * x, -scale * y, None]


angle = CustomKernel("angle", source=SOURCE, host=on_host, gradient=gradient)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    return angle(Tensor.empty(y.shape, device=y.device), y, x, y.numel())


if __name__ == "__main__":
    replayed = TinyJit(atan2)
    for call in range(1, 6):
        y, x = Tensor.randn(4, 6).T, Tensor.randn(4, 6).T
        error = np.abs(replayed(y, x).numpy() - np.arctan2(y.numpy(), x.numpy())).max()
        print(f"call {call}: at most {error:.1e} from NumPy")
