"""JSON values and arrays in a ZIP file, without pickle. docs/model-files.md gives the format."""

import io
import json
import math
import os
import shutil
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeIs

import numpy as np

from fastlr.atomic import write_atomically

_HEADER = "model.json"
_RAW_KINDS = "biufSUMm"  # dtypes whose bytes are their values
_JSON_DTYPES: dict[str, Any] = {"object": np.dtype(object), "string": np.dtypes.StringDType()}
_MIN_MASKED_BYTES = 1024  # a smaller array saves less than its mask costs
_MAX_INLINE_BYTES = 2048  # a member takes longer to write and read than this much hexadecimal

type File = str | os.PathLike[str] | BinaryIO
type Members = dict[str, Any]  # byte buffers by name


def is_stream(file: File, method: str) -> TypeIs[BinaryIO]:
    """Tell a file object, which has `method`, from a path. Raise TypeError for one in text mode."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("A model file is binary: open it in mode 'rb' or 'wb', or pass its path.")
    return hasattr(file, method) and not isinstance(file, os.PathLike)


def write_archive(file: File, header: dict[str, Any]) -> None:
    """Write a dict of values. Raise TypeError for a value that the format cannot store."""
    members: Members = {}
    text = json.dumps(_encode(header, members), allow_nan=False)
    buffer = io.BytesIO()  # zipfile seeks, which is slow on a file and fails in append mode
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in ({_HEADER: text} | members).items():
            archive.writestr(zipfile.ZipInfo(name), content)  # no timestamp: reproducible
    buffer.seek(0)
    if is_stream(file, "write"):
        shutil.copyfileobj(buffer, file)
    else:
        with write_atomically(file) as stream:
            shutil.copyfileobj(buffer, stream)


def _encode(value: Any, members: Members) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, (list, range)):
        return [_encode(item, members) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": _encode(list(value), members)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(item, members) for key, item in value.items()}
        return {"$dict": _encode([list(pair) for pair in value.items()], members)}
    if hasattr(value, "__array__"):
        return {"$array": _encode_array(np.asarray(value), members)}
    raise TypeError(f"A model file cannot hold {value!r}.")


def _encode_array(array: Any, members: Members) -> dict[str, Any]:
    if array.dtype.kind not in _RAW_KINDS:
        values = _encode(array.ravel().tolist(), members)
        dtype = "string" if array.dtype.kind == "T" else "object"
        return {"dtype": dtype, "shape": array.shape, "values": values}
    order = "F" if np.isfortran(array) else "C"
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    description = {"dtype": array.dtype.str, "shape": array.shape, "order": order}
    values = array.ravel(order)
    if array.dtype == np.float64 and array.nbytes >= _MIN_MASKED_BYTES:
        is_stored = values.view(np.int64) != 0  # also -0.0, so that all bits are kept
        if 2 * np.count_nonzero(is_stored) <= array.size:
            description["mask"] = _store_values(members, np.packbits(is_stored))
            values = values[is_stored]
    return description | {"member": _store_values(members, values)}


def _store_values(members: Members, values: np.ndarray) -> Any:
    """Return the name of a new member with the bytes of `values`, or a few bytes themselves."""
    if values.nbytes <= _MAX_INLINE_BYTES:
        return _encode(values.tobytes(), members)
    name = f"arrays/{len(members)}"
    members[name] = values.view(np.uint8).data
    return name


class Reader:
    """An open archive. Its allocations are bounded by a multiple of the file size."""

    def __init__(self, stream: BinaryIO) -> None:
        self._remaining_bytes = stream.seek(0, os.SEEK_END)
        self._archive = zipfile.ZipFile(stream)
        self.header = json.loads(self._read_member(_HEADER))

    def _read_member(self, name: str) -> bytes:
        member = self._archive.getinfo(name)
        self._remaining_bytes -= max(member.file_size, member.compress_size)
        if member.compress_type != zipfile.ZIP_STORED or self._remaining_bytes < 0:
            raise ValueError(f"{name} is compressed, or declares more bytes than the file has")
        return self._archive.read(member)  # which verifies its checksum

    def decode(self, value: Any) -> Any:
        """Convert a part of `header` back to the values that were written."""
        match value:
            case list():
                return list(map(self.decode, value))
            case {"$float": str(text)}:
                return float(text)
            case {"$bytes": str(text)}:
                return bytes.fromhex(text)
            case {"$tuple": list(items)}:
                return tuple(self.decode(items))
            case {"$dict": list(pairs)}:
                return dict(self.decode(pairs))
            case {"$array": {"values": list(values), "dtype": dtype, "shape": shape}}:
                return (
                    np.fromiter(self.decode(values), object)
                    .astype(_JSON_DTYPES[dtype])
                    .reshape(shape)
                )
            case {"$array": description}:
                return self._read_array(**description)
            case dict():
                return {key: self.decode(item) for key, item in value.items()}
        return value

    def _read_bytes(self, source: Any) -> bytes:
        is_member = isinstance(source, str)
        return self._read_member(source) if is_member else bytes.fromhex(source["$bytes"])

    def _read_array(
        self, dtype: str, shape: list[int], order: Any, member: Any, mask: Any = None
    ) -> Any:
        if np.dtype(dtype).kind not in _RAW_KINDS:
            raise ValueError(f"an array has the dtype {dtype}")
        values = np.frombuffer(self._read_bytes(member), dtype)
        if mask is not None:
            values = _apply_mask(values, self._read_bytes(mask), math.prod(shape))
        array = values.reshape(shape, order=order)
        return array.astype(array.dtype.newbyteorder("="))  # a writable copy


def _apply_mask(values: np.ndarray, mask: bytes, size: int) -> np.ndarray:
    """Return `size` numbers: `values` where the bits of `mask` are set, and elsewhere 0."""
    is_stored = np.unpackbits(np.frombuffer(mask, np.uint8))[:size].view(bool)
    if values.dtype != "<f8" or (len(is_stored), is_stored.sum()) != (size, len(values)):
        raise ValueError("an array does not match its mask")
    result = np.zeros(size, values.dtype)
    result[is_stored] = values
    return result
