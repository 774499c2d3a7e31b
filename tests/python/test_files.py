"""Safetensors, GGUF and PyTorch's checkpoints, against the packages that define them."""

import collections
import io
import json
import os
import pickle
import signal
import struct
import subprocess
import sys
import tarfile

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tinsmith import Context, Device, GlobalCounters, Tensor, _core
from tinsmith.llm.gguf import gguf_load
from tinsmith.nn.state import safe_load, safe_save, torch_load

DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's a file é"


def samples():
    tensors = {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES.split()}
    return tensors | {'重み "x"\n': torch.tensor(1.5), "empty": torch.zeros(0, 3)}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].dtype.itemsize == expected.itemsize
        assert_array_equal(ours[name].double().numpy(), expected.detach().double().numpy(), strict=True)


def test_safetensors_go_both_ways_and_over_their_source(path):
    safetensors.torch.save_file(samples(), path)
    path.chmod(0o640)
    loaded = safe_load(path)
    safe_save(loaded, path, {"ключ": "значение"})
    assert_same(loaded, samples())
    assert_same(loaded, safetensors.torch.load_file(path))
    assert {name: x.dtype for name, x in safetensors.torch.load_file(path).items()} == {
        name: x.dtype for name, x in samples().items()
    }
    assert safetensors.safe_open(path, "pt").metadata() == {"ключ": "значение"}
    assert path.stat().st_mode & 0o777 == 0o640
    assert list(path.parent.iterdir()) == [path]


def test_writing_to_a_loaded_tensor_leaves_the_file_alone(path):
    safe_save({"x": Tensor([1, 2])}, path)
    x = safe_load(path)["x"]
    x += 1
    assert (x.tolist(), safe_load(path)["x"].tolist()) == ([2, 3], [1, 2])


def test_saving_through_a_link_keeps_the_link(path):
    link = path.with_name("link")
    safe_save({}, path)
    link.symlink_to(path)
    safe_save({"x": Tensor([1])}, link)
    assert link.is_symlink() and list(safe_load(path)) == ["x"]


@pytest.mark.parametrize(("handler", "status"), [("SIG_DFL", -signal.SIGXFSZ), ("SIG_IGN", 1)], ids=["killed", "full"])
def test_an_interrupted_save_leaves_the_old_file(path, handler, status):
    safe_save({"old": Tensor([1])}, path)
    program = f"""
import resource, signal, sys, tinsmith
x = tinsmith.Tensor(bytes(100000))
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))
tinsmith.nn.state.safe_save({{"new": x}}, sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", program, path], capture_output=True).returncode == status
    assert safe_load(path)["old"].tolist() == [1]


def test_what_could_not_be_loaded_is_not_saved(path):
    safe_save({"old": Tensor([1])}, path)
    with pytest.raises(ValueError, match="too large"):
        safe_save({"new": Tensor([2])}, path, {"notes": "x" * 100_000_000})
    assert list(safe_load(path)) == ["old"]


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def test_misaligned_tensors_and_any_byte_as_a_bool(path):
    header = {"wide": entry([1], 3, 11, "F64"), "flags": entry([3], 0, 3, "BOOL")}
    path.write_bytes(safetensors_bytes(header, bytes([0, 1, 254]) + struct.pack("<d", 2.5)))
    loaded = safe_load(path)
    assert (loaded["wide"].tolist(), loaded["flags"].int().tolist()) == ([2.5], [0, 1, 1])


@pytest.mark.parametrize("dtype, size", [("C64", 16), ("F8_E8M0", 2), ("F4", 1)])
def test_a_type_with_no_dtype_fails_only_where_it_is_used(path, dtype, size):
    header = {"x": entry([1], 0, 1), "odd": entry([2], 1, 1 + size, dtype), "__metadata__": {"note": "a\0b"}}
    path.write_bytes(safetensors_bytes(header, b"\7" + bytes(size)))
    loaded = safe_load(path)
    assert loaded["x"].item() == 7
    for use in Tensor.numpy, lambda x: 1 + x, lambda x: safe_save({"odd": x}, path):
        with pytest.raises(NotImplementedError, match=f"'odd' has the unsupported dtype {dtype}"):
            use(loaded["odd"])


def gguf_bytes(tensors=0, keys=0, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def gguf_tensor(sizes, kind, offset=0, name=b"w"):
    return struct.pack(f"<QcI{len(sizes)}QIQ", 1, name, len(sizes), *sizes, kind, offset)


BAD_FILES = {
    "empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "neither": b"<!DOCTYPE html>",
    "torch_load": b"PK\3\4 and so on",
    "no weight_map": b'{"hidden_size": 1}',
    "beside the index": b'{"weight_map": {"x": "../other"}}',
    "the limit is 100000000": struct.pack("<Q", 2**31) + b"{}",
    "not a JSON object": safetensors_bytes(b"{"),
    "duplicate": safetensors_bytes(b'{"x": 1, "x": 2}'),
    "needs a dtype": safetensors_bytes({"x": entry([], 0, 8, None)}, bytes(8)),
    "at most 24": safetensors_bytes({"x": entry([1] * 25, 0, 1)}, bytes(1)),
    "impossible size": safetensors_bytes({"x": entry([2**32, 2**32], 0, 0)}),
    "need 3": safetensors_bytes({"x": entry([3], 0, 2)}, bytes(2)),
    "cut off": safetensors_bytes({"x": entry([3], 0, 3)}, bytes(2)),
    "overlaps": safetensors_bytes({"x": entry([2], 0, 2), "y": entry([2], 1, 3)}, bytes(3)),
    "unused bytes": safetensors_bytes({"x": entry([2], 1, 3)}, bytes(3)),
    "follow the last": safetensors_bytes({"x": entry([2], 0, 2)}, bytes(3)),
    "version 1": gguf_bytes(version=1),
    "big-endian": gguf_bytes(version=3 << 24),
    "past the end": gguf_bytes(tensors=2**62),
    "blocks of 32": gguf_bytes(1, rest=gguf_tensor([33], 8)),
    "not aligned": gguf_bytes(1, rest=gguf_tensor([1], 0, 4) + bytes(64)),
    "comes twice": gguf_bytes(2, rest=gguf_tensor([1], 0) * 2),
    "'v' overlaps": gguf_bytes(2, rest=gguf_tensor([9], 0) + gguf_tensor([1], 0, 32, b"v") + bytes(96)),
    "not UTF-8": gguf_bytes(keys=1, rest=struct.pack("<QcIB", 1, b"\xff", 0, 0)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(ValueError, match=cause):
        safe_load(path)


OVERSIZED_FILES = {
    "over 4194304 values": lambda: safetensors_bytes(b'{"__metadata__": {"x": [' + b"{}," * 5_000_000 + b"{}]}}"),
    "the limit is 100000000": lambda: struct.pack("<Q", 2**32 - 1) + b"{}",
    "cut off": lambda: safetensors_bytes({"x": entry([2**50], 0, 2**50)}),
    "metadata has over": lambda: gguf_bytes(keys=1, rest=struct.pack("<QcIIQ", 1, b"k", 9, 0, 2**23) + bytes(2**23)),
    "past the end": lambda: gguf_bytes(1, rest=gguf_tensor([2**25, 2**25], 0)),
    "the limit is 24": lambda: gguf_bytes(1, rest=struct.pack("<QcI", 1, b"w", 2**32 - 1) + bytes(64)),
}


@pytest.mark.parametrize("cause", OVERSIZED_FILES)
def test_an_oversized_file_is_refused_in_little_memory(built, path, cause):
    path.write_bytes(OVERSIZED_FILES[cause]())
    command = ["prlimit", f"--as={64 << 20}", built("tinsmith"), "inspect", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr, done.stderr


def test_an_oversized_idx_file_is_refused_in_little_memory(built, tmp_path):
    for part in "train", "t10k":
        for name in "images-idx3", "labels-idx1":
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(struct.pack(">3I", 0x802, 2**20, 2**20) + bytes(100))
    command = ["prlimit", f"--as={64 << 20}", built("train_fashion"), tmp_path]
    done = subprocess.run(command, env=os.environ | {"DEV": "CPU"}, capture_output=True, text=True)
    assert done.returncode == 1 and "cut off after 112 bytes" in done.stderr, done.stderr


def test_sharded_safetensors(tmp_path):
    for name in "ab":
        safe_save({name: Tensor([ord(name)])}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}), "utf-8-sig")
    assert {name: x.item() for name, x in safe_load(index).items()} == {"a": 97, "b": 98}
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(OSError, match=r"b\.safetensors"):
        safe_load(index)


def write_weights(path, kind, rows, columns):
    """Writes random blocks, and returns their values."""
    kind = gguf.GGMLQuantizationType[kind]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(rows, columns // length, size), dtype=np.uint8)
    if length == 1:
        blocks[..., -1] &= 0xBF  # finite floats
    else:
        exponents = {"Q2_K": [-3, -1], "Q3_K": [-1], "Q6_K": [-1], "MXFP4": [0], "IQ4_XS": [1]}
        blocks[..., exponents.get(kind.name, [1, 3])] &= 0x83 if kind.name == "MXFP4" else 0xAF
    writer = gguf.GGUFWriter(path, "test")
    writer.add_custom_alignment(64)
    writer.add_array("texts", ["é", ""])
    writer.add_int16("number", -2)
    writer.add_tensor("w", blocks.reshape(rows, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.dequantize(blocks.reshape(rows, -1), kind)


@pytest.mark.parametrize(
    "kind",
    [
        "F32",
        "F16",
        "BF16",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "Q2_K",
        "Q3_K",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4",
    ],
)
def test_gguf_values(path, kind):
    expected = write_weights(path, kind, 3, 512)
    metadata, tensors = gguf_load(path)
    assert (metadata["texts"], metadata["number"]) == (["é", ""], -2)
    assert_allclose(tensors["w"].float().numpy(), expected, atol=1e-6 * np.abs(expected).max())


def test_gguf_metadata_keeps_every_number(path):
    numbers = {"floats": [1.5, -np.inf, np.inf, 2.0**64], "float": -np.inf, "huge": 2**64 - 1}
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("floats", numbers["floats"])
    writer.add_float32("float", numbers["float"])
    writer.add_uint64("huge", numbers["huge"])
    writer.add_float64("nan", np.nan)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = gguf_load(path)[0]
    assert numbers.items() <= metadata.items() and np.isnan(metadata["nan"])


@pytest.mark.parametrize("number, name", [(17, "IQ2_XS"), (999, "TYPE_999")])
def test_a_gguf_type_that_cannot_be_unpacked_is_listed_and_refused_by_name(path, built, number, name):
    path.write_bytes(gguf_bytes(1, rest=gguf_tensor([256], number)) + bytes(128))
    listing = subprocess.run([built("tinsmith"), "inspect", path], capture_output=True, text=True).stdout
    assert f"{name} (256) 1 tensors" in " ".join(listing.split())
    with pytest.raises((ValueError, NotImplementedError), match=name):
        gguf_load(path)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("shape", [(1024,), (9, 1024)])
@pytest.mark.parametrize("device", [Device.DEFAULT, "CL"])
def test_quantized_weights_are_unpacked_inside_the_product(path, kind, shape, device):
    expected = write_weights(path, kind, 512, 1024)
    x = np.random.default_rng(1).standard_normal(shape, dtype=np.float32)
    # For several rows, CUDA writes the floats to its workspace and reads them once, so that cuBLASLt can take them.
    most_bytes = expected.nbytes * (2.5 if device == "CUDA" and x.ndim > 1 else 0.5)
    with Context(DEV=device):
        weight = gguf_load(path)[1]["w"]
        for _ in range(2):  # a second use is when other lazy values get stored
            GlobalCounters.reset()
            assert_allclose((Tensor(x) @ weight.T).numpy(), x @ expected.T, atol=1e-4 * np.abs(expected).max())
            assert weight.device == device and GlobalCounters.global_mem < most_bytes


@pytest.mark.parametrize("rows", [(1, 1), (3, 8)])
def test_quantized_matrices_that_are_picked_are_unpacked_inside_the_product_too(path, rows):
    expected = write_weights(path, "Q4_K", 4 * 256, 512).reshape(4, 256, 512)[[3, 0, 3]]
    blocks = _core.archive_get_stored(_core.archive_load(path), "w").to(None).reshape(4, 256, -1).realize()
    x = Tensor.randn(*rows, 512).quantize_activations()
    wanted = x.numpy() @ expected.swapaxes(1, 2)
    GlobalCounters.reset()
    found = x @ _core.dequantize(blocks.embedding(Tensor([3, 0, 3])), "Q4_K").transpose(1, 2)
    assert_allclose(found.numpy(), wanted, atol=1e-4 * np.abs(wanted).max())
    assert GlobalCounters.global_mem < expected.nbytes / 2


def test_a_split_gguf_model_is_read_whole_or_not_at_all(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "test", split_max_tensors=2)
    for number in range(5):
        writer.add_tensor(f"w{number}", np.full(3, number, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, third = sorted(tmp_path.iterdir())
    for metadata, tensors in gguf_load(first), gguf_load(third, mmap=True), gguf_load(Tensor(first)):
        assert (metadata["general.architecture"], metadata["split.no"]) == ("test", 0)
        assert {name: x.tolist() for name, x in tensors.items()} == {f"w{n}": [n] * 3 for n in range(5)}

    with pytest.raises(ValueError, match="one of 3 parts"):
        gguf_load(Tensor(first.read_bytes()))
    third.rename(second)
    with pytest.raises(ValueError, match="not part 2 of 3"):
        gguf_load(first)
    second.unlink()
    with pytest.raises(OSError, match="00002-of-00003"):
        gguf_load(first)


def test_the_inspect_command(path, built):
    def inspect():
        return subprocess.run([built("tinsmith"), "inspect", path], capture_output=True, text=True)

    write_weights(path, "Q8_0", 3, 64)
    assert " ".join(inspect().stdout.split()).endswith("number -2 tensors w Q8_0 (3, 64) 1 tensors, 192 values, 0.0 MB")
    safe_save({"a\nb\x1b": Tensor([1])}, path)
    assert "a\\nb\\u001B" in inspect().stdout
    path.write_bytes(LFS_POINTER)
    assert inspect().returncode == 1 and "git lfs pull" in inspect().stderr


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_load(path, zipped):
    base = torch.arange(24.0).reshape(4, 6)
    tensors = collections.OrderedDict(base=base, view=base[1:, ::2].T, parameter=torch.nn.Parameter(base + 1))
    tensors |= {name: x for name, x in samples().items() if zipped or not name.startswith(("uint", "float8"))}
    torch.save({"model": tensors, "epoch": 3}, path, _use_new_zipfile_serialization=zipped)
    for source in path, Tensor(path):
        loaded = torch_load(source)
        assert loaded["epoch"] == 3
        assert_same(loaded["model"], tensors)

    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="torch_load"):
        torch_load(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_load_keeps_plain_values(path, zipped):
    numbers = [np.float64(0.1), np.float32(1.5), np.float16(2), np.int64(-3), np.uint8(200), np.True_]
    values = {"state": collections.defaultdict(list, a=[1]), "seen": {1, 2}, "raw": b"\xff", "numbers": numbers}
    values |= {"milestones": collections.Counter([3, 3]), "recent": collections.deque([1], 2)}
    torch.save(values | {"negated": torch._neg_view(torch.ones(2))}, path, _use_new_zipfile_serialization=zipped)
    loaded = torch_load(path)
    assert loaded.pop("negated").tolist() == [-1, -1] and loaded == values and loaded["state"]["new"] == []


def test_torch_load_checks_checksums_only_where_there_are_some(path):
    x = torch.full((64,), 65, dtype=torch.uint8)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(x, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch_load(path).tolist() == x.tolist()
    torch.save(x, path)
    path.write_bytes(path.read_bytes().replace(b"A" * 64, b"B" * 64))
    with pytest.raises(ValueError, match="CRC"):
        torch_load(path)


class Reference:
    """Stands in a pickle for something that is stored outside it."""

    def __init__(self, identity):
        self.identity = identity


class Call:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def pickles(*values):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value.identity if isinstance(value, Reference) else None

    stream = io.BytesIO()
    for value in values:
        Pickler(stream, 2).dump(value)
    return stream.getvalue()


SIX_FLOATS = struct.pack("<q6f", 6, *range(6))


def test_torch_load_of_a_view_of_a_storage(path):
    storage = Reference(("storage", torch.FloatStorage, "whole", "cpu", 6, ("part", 2, 4)))
    tensor = Call(torch._utils._rebuild_tensor, (storage, 1, (2,), (1,)))
    path.write_bytes(pickles(0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, tensor, ["whole"]) + SIX_FLOATS)
    assert torch_load(path).tolist() == [3, 4] == torch.load(path, weights_only=False).tolist()


def test_torch_load_of_the_tar_format(path):
    def write(contents):
        matrix = pickles((20, 10, torch.FloatTensor)) + struct.pack("<6q", 2, 3, 2, 1, 3, 0)
        part = pickles((21, 11, torch.FloatTensor)) + struct.pack("<4q", 1, 2, 1, 1)
        storages = pickles(1, (10, "cpu", torch.FloatStorage)) + SIX_FLOATS + pickles([(11, 10, 2, 4)])
        members = {"storages": storages, "tensors": pickles(2) + matrix + part, "pickle": pickles(contents)}
        with tarfile.open(path, "w") as archive:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))

    write({"matrix": Reference("20"), "part": Reference("21")})
    assert_same(torch_load(path), torch.load(path, weights_only=False))
    write(Call(torch.nn.Parameter, (), (Reference("21"), None, None, True, False)))
    assert type(torch_load(path)) is Tensor and torch_load(path).tolist() == [3, 4]


def test_torch_load_calls_nothing_that_the_file_names(path):
    folder = path.with_name("made")

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder),)

    torch.save({"hook": MakesFolder(), "x": torch.ones(2)}, path)
    assert torch_load(path)["x"].tolist() == [1, 1]
    path.write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match="not a PyTorch checkpoint"):
        torch_load(path)
    assert not folder.exists()
