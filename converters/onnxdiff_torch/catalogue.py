"""What `onnxdiff search` starts from in torch: the samples of OpInfo, the table behind torch's own operator tests."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pkgutil import resolve_name
from typing import Any

import torch

from onnxdiff.converter import not_installed

_NAMESPACES = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch.Tensor")
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)
_PUBLIC = re.compile(r"((nn\.functional|linalg|fft|special)\.)?([A-Za-z]\w*|__\w+__)")
_MOST_SAMPLES = 120


class TorchCatalogue:
    checks_inputs = True

    def examples(self) -> Mapping[str, Callable[[], None]]:
        return {}

    def samples(self) -> Mapping[str, Callable[[], list[Any]]]:
        try:
            from torch.testing._internal.common_methods_invocations import op_db  # It takes 5 s.
        except ModuleNotFoundError as error:
            raise not_installed(error.name or "expecttest", "torch") from error

        variants: dict[str, list[tuple[Any, Any]]] = {}
        for info in op_db:
            # The others give uninitialised memory, or are no public function.
            if info.supported_dtypes("cpu") and not info.has_nondeterministic_output and _PUBLIC.fullmatch(info.name):
                variants.setdefault(info.name, []).append((info, info.op))
                if info.inplace_variant is getattr(torch.Tensor, f"{info.name}_", False):
                    variants.setdefault(f"{info.name}_", []).append((info, info.inplace_variant))
        return {name: partial(_samples, each) for name, each in variants.items()}

    def functions(self, name: str) -> Mapping[str, Callable[..., Any]]:
        found = {}
        for op in (f"{home}.{name}" for home in _NAMESPACES):
            with suppress(AttributeError, ValueError):
                if callable(function := resolve_name(op.replace(".", ":", 1))) and not isinstance(function, type):
                    found[op] = function
        return found

    def start(self, seed: int) -> None:
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(seed)


def _samples(variants: list[tuple[Any, Any]]) -> list[Any]:
    found = []
    for info, function in variants:
        for dtype in [each for each in _DTYPES if each in info.supported_dtypes("cpu")][:1]:
            trained = info.supports_autograd and dtype.is_floating_point
            drawn = islice(info.sample_inputs_func(info, "cpu", dtype, trained), _MOST_SAMPLES)
            found += [(function, (each.input, *each.args), each.kwargs) for each in drawn]
    return found


CATALOGUE = TorchCatalogue()
