"""Read pickles of NumPy arrays and tensors without running anything from them, and without holding their data.

Every name that a pickle asks for is answered with a stand-in that only keeps its arguments.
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


def leaves(root: Any, *, objects: bool = False) -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, by dotted path. With `objects`, also what `Unbuilt` ones hold."""
    waiting = [("", root)]
    for _ in range(_MOST_LEAVES):
        if not waiting:
            return
        path, item = waiting.pop()
        if objects and isinstance(item, Unbuilt):
            item = item.contents()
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


class Unbuilt:
    """An object of any class that is not admitted. It takes whatever a pickle does to it, and runs nothing."""

    state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "Unbuilt":
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("entries", {})[key] = value

    def _discard(self, items: Any) -> None:
        pass

    append = extend = add = _discard

    def contents(self) -> dict[Any, Any]:
        """The entries of a kind of dict, or the weights and layers of a torch model that was saved whole."""
        match self.state:
            case {"_parameters": dict(parameters), "_buffers": dict(buffers), "_modules": dict(layers)}:
                unsaved = self.state.get("_non_persistent_buffers_set", ())
                return parameters | {name: x for name, x in buffers.items() if name not in unsaved} | layers
        return vars(self).get("entries", {})


class PickledTensor(StandIn):
    def is_weight(self) -> bool:
        """False for what only NumPy pickles like a tensor: a single number such as a score, text, or objects."""
        return True

    def lazy(self) -> LazyTensor:
        raise NotImplementedError


class _Dtype(StandIn):
    def is_number(self) -> bool:
        return bool(re.fullmatch(r"[biufc]\d+", str(self.arguments[0])))

    def build(self) -> np.dtype:
        if not self.is_number():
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


class PickledArray(PickledTensor):
    def is_weight(self) -> bool:
        return not isinstance(self, _Scalar) and self.state[-3].is_number()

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


class _Scalar(PickledArray):
    def __init__(self, dtype: _Dtype, data: bytes) -> None:
        self.state = ((), dtype, False, data)


class _Buffer(PickledArray):
    def __init__(self, data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> None:
        self.state = (shape, dtype, order == "F", data)


class _First(StandIn):
    """For a function that only wraps its first argument."""

    def __new__(cls, first: Any = b"", *_: Any) -> Any:
        return first


class _WithAttributes(StandIn):
    """torch pickles a tensor that has attributes as a call of the function, here a stand-in, that makes a plain one."""

    def __new__(cls, rebuild: Callable[..., Any], _: Any, arguments: tuple[Any, ...], *rest: Any) -> Any:
        return rebuild(*arguments)


class _PaddleTensor(StandIn):
    """Paddle pickles a tensor as the call `tuple((name, array))`."""

    def __new__(cls, pair: tuple[str, PickledArray]) -> Any:
        return pair[1]


class Unpickler(pickle._Unpickler):
    """The pure Python unpickler, since only its opcodes can be replaced."""

    admitted: ClassVar[Mapping[str, Any]] = {
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": _First,
        "builtins.bytes": _First,
        "builtins.set": set,
        "builtins.tuple": _PaddleTensor,
        "numpy.dtype": _Dtype,
        "numpy.ndarray": PickledArray,
        "numpy.core.multiarray._reconstruct": PickledArray,
        "numpy.core.multiarray.scalar": _Scalar,
        "numpy.core.numeric._frombuffer": _Buffer,
        "torch._utils._rebuild_parameter": _First,
        "torch._utils._rebuild_parameter_with_state": _First,
        "torch._tensor._rebuild_from_type_v2": _WithAttributes,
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
        if wanted in self.admitted:
            return self.admitted[wanted]
        # Skipping one of these would lose a weight.
        if re.fullmatch(r"torch\.(_utils\._rebuild_\w+|\w+Storage)", wanted):
            raise Refused(f"it holds a kind of tensor that cannot be read ({wanted}). Save plain, dense tensors")
        return type(f"{module}.{name}", (Unbuilt,), {})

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
