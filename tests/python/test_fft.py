"""Fourier transforms, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from op_checks import case, check, noise

from tinsmith import Context, Tensor, vmap


def assert_close(got, expected, tolerance):
    assert_allclose(got.numpy(), expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(
    "rows, n",
    [(1, 1), (2, 2), (3, 7), (2, 45), (9, 64), (8, 75), (8, 131), (9, 122), (30, 166), (2, 262), (1, 131), (1, 1728)],
)
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-6), (np.float64, 1e-14)])
@Context(INTERPRET=1)
def test_any_length(rows, n, dtype, tolerance):
    x = noise((rows, n), dtype=dtype)
    z = x + 1j * noise((rows, n), 1, dtype=dtype)
    assert_close(Tensor(x).rfft(), np.fft.rfft(x.astype(float)), tolerance)
    assert_close(Tensor(x).fft(), np.fft.fft(x.astype(float)), tolerance)
    assert_close(Tensor(z).ifft(), np.fft.ifft(z.astype(complex)), tolerance)
    assert_close(Tensor(z).irfft(n), np.fft.irfft(z.astype(complex), n), tolerance)


def test_options_and_derivatives():
    stft = "torch.stft(x, 8, 3, 6, y, normalized=True, return_complex=True)"
    cases = [
        case("x.rfft(48, 0, 'ortho').as_real() ~ torch.view_as_real(torch.fft.rfft(x, 48, 0, 'ortho'))", (50, 2)),
        case(
            "x.complex(y).fft(9, norm='forward').abs() ~ torch.fft.fft(x + 1j * y, 9, norm='forward').abs()", (5,), (5,)
        ),
        case("x.rfft().irfft() * x ~ torch.fft.irfft(torch.fft.rfft(x)) * x", (8, 50)),
        case("x.complex(y).irfft(axis=1) ~ torch.fft.irfft(x + 1j * y, dim=1)", (2, 4, 3), (2, 4, 3)),
        case(f"x.stft(8, 3, y, normalized=True).as_real() ~ torch.view_as_real({stft})", (2, 20), (6,)),
    ]
    check(cases, compiled=False)


def test_mapped_and_sharded():
    x = noise((2, 8, 50))
    assert_close(vmap(Tensor.rfft)(Tensor(x)), np.fft.rfft(x), 1e-6)
    assert_close(Tensor(x).shard(("CPU:0", "CPU:1"), 0).rfft(), np.fft.rfft(x), 1e-6)


def test_whispers_log_mel_front_end():
    time = np.arange(8000) / 16000
    audio = (0.3 * np.sin(2 * np.pi * 440 * time * (1 + time)) + 0.01 * noise(8000)).astype(np.float32)
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, 82) - 1)
    filters = np.float32([np.interp(np.arange(201) * 40, edges[i : i + 3], [0, 0.02, 0]) for i in range(80)])
    window = torch.hann_window(400)

    def log_mel(spectra, filters):
        levels = (filters @ spectra[..., :-1].abs() ** 2).clamp(1e-10).log10()
        return (levels.maximum(levels.max() - 8) + 4) / 4

    expected = log_mel(
        torch.stft(torch.tensor(audio), 400, 160, window=window, return_complex=True), torch.tensor(filters)
    )
    got = log_mel(Tensor(audio).stft(400, 160, Tensor(window.numpy())), Tensor(filters))
    assert_allclose(got.numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "compute, cause",
    [
        (lambda: Tensor([1j]).rfft(), "must be real"),
        (lambda: Tensor([1.0]).fft(0), "length cannot be 0"),
        (lambda: Tensor([1.0]).fft(axis=1), "out of range"),
        (lambda: Tensor.ones(9).stft(4, window=Tensor.ones(5)), "does not fit"),
    ],
)
def test_bad_input_is_an_error(compute, cause):
    with pytest.raises(RuntimeError, match=cause):
        compute()
