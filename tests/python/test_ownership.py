"""A tensor owns its values, whatever becomes of the file or the memory that they came from."""

import gzip
import os
import struct

import gguf
import numpy as np
import pytest

from tinsmith import GlobalCounters, Tensor, TinyJit, _core
from tinsmith.llm.gguf import gguf_load
from tinsmith.nn.state import safe_load, safe_load_metadata, safe_save, torch_load

VALUES = np.arange(1, 5001, dtype=np.float32)  # several pages


def from_safetensors(path, source=os.fspath):
    safe_save({"w": Tensor(VALUES)}, path)
    return safe_load(source(path))["w"]


def from_gguf(path):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", VALUES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf_load(path)[1]["w"]


def from_idx(path):
    path.write_bytes(gzip.compress(struct.pack(">2I", 0xD01, len(VALUES)) + VALUES.astype(">f4").tobytes()))
    return _core.idx_load(path)


def from_torch(path):
    import torch

    torch.save(torch.tensor(VALUES), path)
    return torch_load(Tensor(path))


def from_raw_bytes(path):
    VALUES.tofile(path)
    return Tensor(path).bitcast("float32")


def from_header(path):
    safe_save({"w": Tensor(VALUES)}, path)
    raw, start, _ = safe_load_metadata(path)
    return raw[start:].bitcast("float32")


LOADERS = {
    "safetensors": from_safetensors,
    "safetensors on the disk": lambda path: from_safetensors(path, lambda _: Tensor(path)),
    "gguf": from_gguf,
    "idx": from_idx,
    "torch": from_torch,
    "raw": from_raw_bytes,
    "by its header": from_header,
    "written to the disk": lambda path: Tensor(VALUES).to(f"disk:{path}"),
}
MISHAPS = {
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "emptied": lambda path: path.write_bytes(b""),
    "shortened": lambda path: os.truncate(path, 5000),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("loader", LOADERS)
def test_a_realized_tensor_does_not_depend_on_its_file(tmp_path, loader, mishap):
    x = LOADERS[loader](tmp_path / "file").realize()
    doubled = x * 2
    MISHAPS[mishap](tmp_path / "file")
    assert (x.tolist(), x[-2:].tolist(), doubled.tolist()[-1]) == (VALUES.tolist(), [4999, 5000], 10000)


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("loader", LOADERS)
def test_an_unrealized_one_is_right_or_an_error(tmp_path, loader, mishap):
    x = LOADERS[loader](tmp_path / "file")
    MISHAPS[mishap](tmp_path / "file")
    if x.device.startswith("DISK") and mishap != "deleted":
        with pytest.raises(OSError, match="has changed since it was opened"):
            x.tolist()
    else:
        assert x.tolist() == VALUES.tolist()


def test_a_mapping_is_asked_for(tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    path = tmp_path / "file"
    x = from_safetensors(path)
    assert not is_mapped()
    x = safe_load(path, mmap=True)["w"]
    assert is_mapped() and x.tolist() == VALUES.tolist()
    x += 1
    assert (x[0].item(), safe_load(path)["w"][0].item()) == (2, 1)


def test_a_disk_tensor_reads_only_the_part_that_is_used(tmp_path):
    huge = Tensor.empty(1 << 40, dtype="uint8", device=f"disk:{tmp_path / 'sparse'}").reshape(-1, 4)
    huge[-1] = 7
    assert huge.bitcast("int16")[-2:].tolist() == [[0, 0], [0x707, 0x707]]


def test_disk_tensors_see_each_others_writes_and_earlier_results_do_not(tmp_path):
    path = tmp_path / "file"
    words = Tensor([1, 2, 3], dtype="int16").to(f"disk:{path}")
    raw, unread = Tensor(path).realize(), Tensor(path)
    before = words + 0
    raw[3] = 1
    words += 1
    assert (before.tolist(), words.tolist()) == ([1, 2, 3], [2, 259, 4])
    assert raw.tolist() == unread.tolist() == list(path.read_bytes()) == [2, 0, 3, 1, 4, 0]


def imported():
    array = np.zeros((2, 2), np.float32)
    return Tensor.from_dlpack(array), array


def imported_read_only():
    array = np.zeros((2, 2), np.float32)
    return Tensor.from_dlpack(np.broadcast_to(array, (2, 2))), array


def exported():
    x = Tensor.zeros(2, 2, device="CPU")
    return x, np.from_dlpack(x)


def by_address():
    array = np.zeros((2, 2), np.float32)
    return Tensor.from_blob(array.ctypes.data, (2, 2), device="CPU"), array


COPIES = {
    "clone": Tensor.clone,
    "of a view": lambda x: x.T.detach().clone(),
    "of an expression": lambda x: (x * 2).clone(),
    "to": lambda x: x.to("CPU:1"),
    "shard": lambda x: x.shard(("CPU", "CPU:1"), 0),
    "contiguous": lambda x: x.T.contiguous(),
    "assign": lambda x: Tensor.ones(2, 2, device="CPU").realize().assign(x),
    "jitted": lambda x: TinyJit(Tensor.clone)(x),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("share", [imported, imported_read_only, exported, by_address])
def test_a_copy_of_shared_memory_is_a_snapshot(share, copy):
    x, array = share()
    snapshot = COPIES[copy](x)
    array += 1
    assert (snapshot.tolist(), x.tolist()) == ([[0, 0]] * 2, [[1, 1]] * 2)


def test_what_was_built_before_an_export_does_not_see_the_consumers_writes():
    x = Tensor([1.0, 2.0], device="CPU")
    snapshot, doubled = x.clone(), x * 2
    np.from_dlpack(x)[:] = 9
    assert (snapshot.tolist(), doubled.tolist(), x.tolist()) == ([1, 2], [2, 4], [9, 9])


def test_a_snapshot_has_a_gradient_and_memory_that_was_given_back_is_cloned_lazily():
    x, array = exported()
    assert ((x + 3).clone() * x).sum().gradient(x)[0].tolist() == [[3, 3]] * 2
    del array
    kernels = GlobalCounters.kernel_count
    x.clone()
    assert GlobalCounters.kernel_count == kernels


def test_data_takes_no_writes_and_numpy_is_a_copy():
    x = Tensor([1, 2, 3]).realize()
    with pytest.raises(TypeError, match="read-only"):
        x.data()[0] = 9
    assert x.numpy().flags.owndata
