"""Read pickles of NumPy arrays and tensors without running anything from them, and without holding their data.

Every name that a pickle asks for is answered with a stand-in that only keeps its arguments, or is refused.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from onnxdiff.storage.lazy import LazyTensor, read_span
from onnxdiff.storage.limits import Refused

_MOST_LEAVES = 1_000_000  # a pickle can refer to one dict many times over, and so be small and hold billions
_LONG = 4096  # bytes: anything longer is an array's data, and stays in the file


def leaves(root: Any) -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, by dotted path."""
    waiting = [("", root)]
    for _ in range(_MOST_LEAVES):
        if not waiting:
            return
        path, item = waiting.pop()
        if isinstance(item, Mapping | list | tuple):
            if path.count(".") > 100:
                raise Refused("its values are nested without end")
            entries = item.items() if isinstance(item, Mapping) else enumerate(item)
            waiting += reversed([(f"{path}.{key}" if path else str(key), value) for key, value in entries])
        elif item is not None:
            yield path, item
    raise Refused(f"it holds more than {_MOST_LEAVES:,} values")


class StandIn:
    """NumPy's own classes trust a pickle's state, down to raw pointers, so these only keep it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class PickledTensor(StandIn):
    def lazy(self) -> LazyTensor:
        raise NotImplementedError


class _Dtype(StandIn):
    def build(self) -> np.dtype:
        if not re.fullmatch(r"[biufc]\d+", self.arguments[0]):
            raise Refused("an array in it does not hold numbers")
        return np.dtype(self.arguments[0]).newbyteorder(self.state[1] if self.state else "=")


@dataclass(frozen=True)
class _Span:
    path: Path
    offset: int
    size: int
    text: bool = False
    """Protocol 2 has no bytes, and spells each as one character in UTF-8."""

    def read(self) -> np.ndarray:
        data = read_span(self.path, self.offset, self.size)
        return np.frombuffer(str(data.data, "utf-8").encode("latin1"), np.uint8) if self.text else data


class _Array(PickledTensor):
    def lazy(self) -> LazyTensor:
        *_, shape, described, fortran, data = self.state
        stored = described.build()
        dtype = stored.newbyteorder("=")
        if isinstance(data, _Span) and not data.text and data.size != prod(shape) * dtype.itemsize:
            raise Refused("an array in it has the wrong length")

        def read() -> np.ndarray:
            raw = data.read() if isinstance(data, _Span) else data.encode("latin1") if isinstance(data, str) else data
            return np.asarray(np.frombuffer(raw, stored).reshape(shape, order="F" if fortran else "C"), dtype)

        return LazyTensor(tuple(shape), dtype, read)


class _Scalar(_Array):
    def __init__(self, dtype: _Dtype, data: bytes) -> None:
        self.state = ((), dtype, False, data)


class _Buffer(_Array):
    def __init__(self, data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> None:
        self.state = (shape, dtype, order == "F", data)


class _First(StandIn):
    """For a function that only wraps its first argument."""

    def __new__(cls, first: Any = b"", *_: Any) -> Any:
        return first


class _PaddleTensor(StandIn):
    """Paddle pickles a tensor as the call `tuple((name, array))`."""

    def __new__(cls, pair: tuple[str, _Array]) -> Any:
        return pair[1]


class Unpickler(pickle._Unpickler):
    """The pure Python unpickler, since only its opcodes can be replaced."""

    admitted: ClassVar[Mapping[str, Any]] = {
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": _First,
        "builtins.bytes": _First,
        "builtins.tuple": _PaddleTensor,
        "numpy.dtype": _Dtype,
        "numpy.ndarray": _Array,
        "numpy.core.multiarray._reconstruct": _Array,
        "numpy.core.multiarray.scalar": _Scalar,
        "numpy.core.numeric._frombuffer": _Buffer,
        "torch._utils._rebuild_parameter": _First,
        "torch._utils._rebuild_parameter_with_state": _First,
    }
    append: Callable[[Any], None]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self._file, self.path = file, Path(file.name).absolute()
        self._size = self.path.stat().st_size

    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if self._file.tell() == self._size:
            raise Refused("it is cut short")
        if wanted not in self.admitted:
            raise Refused(f"it asks for {module}.{name}, and no code is run from such a file")
        return self.admitted[wanted]

    def _skip_frame(self) -> None:
        """Frames only let a reader fetch ahead, which would hide where the data lies."""
        self._file.read(8)

    def _data(self, width: int, text: bool) -> None:
        size, start = int.from_bytes(self._file.read(width), "little"), self._file.tell()
        if start + size > self._size:
            raise Refused("it is cut short")
        if size > _LONG:
            self._file.seek(start + size)
            self.append(_Span(self.path, start, size, text))
        else:
            data = self._file.read(size)
            self.append(data.decode("utf-8", "surrogatepass") if text else data)

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.FRAME[0]: _skip_frame,
        pickle.BINBYTES[0]: lambda self: self._data(4, False),
        pickle.BINBYTES8[0]: lambda self: self._data(8, False),
        pickle.BYTEARRAY8[0]: lambda self: self._data(8, False),
        pickle.BINUNICODE[0]: lambda self: self._data(4, True),
        pickle.BINUNICODE8[0]: lambda self: self._data(8, True),
    }
