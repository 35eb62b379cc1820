"""transformers stores some weights under other names and in other pieces than its models hold them. Ask it how."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxdiff_torch import tensors


@dataclass(frozen=True)
class TransformersModel:
    """The `LibraryModel` for transformers."""

    model: Any
    prefix: str

    def as_loaded(self, stored: Mapping[str, Callable[[], np.ndarray]]) -> tuple[dict[str, np.ndarray], list[str]]:
        """Through `from_pretrained`. Given the tensors and the config, that opens no file and no connection."""
        dtypes = (x.dtype for x in self.model.parameters() if x.is_floating_point())
        widest = max(dtypes, key=lambda dtype: dtype.itemsize)
        state = {key: tensors.to_tensor(read(), "cpu") for key, read in stored.items()}
        with torch.random.fork_rng(devices=[]):  # It draws the weights that are missing.
            twin, report = type(self.model).from_pretrained(
                None, config=self.model.config, state_dict=state, dtype=widest, output_loading_info=True
            )

        def is_loaded(key: str) -> bool:
            # The report is silent on the keys that match these patterns, whether they were found or not.
            if any(re.search(pattern, key) for pattern in twin._keys_to_ignore_on_load_missing or ()):
                return key in stored or key.removeprefix(f"{twin.base_model_prefix}.") in stored
            return key not in report["missing_keys"]

        loaded = {key: tensor for key, tensor in twin.state_dict(keep_vars=True).items() if is_loaded(key)}
        # A tied weight that was drawn must not pass for loaded under its other name.
        drawn = {id(twin.get_parameter_or_buffer(key)) for key in report["missing_keys"]}
        arrays = {key: tensors.to_array(tensor) for key, tensor in loaded.items() if id(tensor) not in drawn}
        return arrays, sorted(report["unexpected_keys"])

    def stored_keys(self) -> dict[str, str | None]:
        """Found with tensors that hold no data."""
        state = {key: torch.empty_like(x, device="meta") for key, x in self.model.state_dict().items()}
        keys = {id(tensor): key for key, tensor in self._stored(state).items()}
        return {key: keys.get(id(tensor)) for key, tensor in state.items()}

    def as_stored(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """As `save_pretrained` would write them."""
        state = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return {key: tensor.numpy() for key, tensor in self._stored(state).items()}

    def _stored(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        loading = sys.modules.get("transformers.core_model_loading")  # Before release 5, a model is stored as it is.
        return loading.revert_weight_conversion(self.model, dict(state)) if loading else state


def library_model(model: torch.nn.Module) -> TransformersModel | None:
    """The one transformers model that this is or wraps."""
    library = sys.modules.get("transformers.modeling_utils")
    paths = [path for path, layer in model.named_modules() if library and isinstance(layer, library.PreTrainedModel)]
    if not paths:
        return None
    prefix = f"{paths[0]}.".lstrip(".")
    if not all(path.startswith(prefix) for path in paths[1:]):
        return None
    return TransformersModel(model.get_submodule(paths[0]), prefix)
