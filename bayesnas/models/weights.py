"""Files of weights, read without running code from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bayesnas.errors import UserError


def read_weights(path: str) -> dict[str, Tensor]:
    """A state dict, also from within a checkpoint, and without a data-parallel wrapper's prefix."""
    file = Path(path).expanduser()
    try:
        if file.suffix == ".safetensors":
            content: Any = safetensors.torch.load_file(file)
        else:
            content = torch.load(file, "cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from error
    except Exception as error:  # the unpickler fails in many ways
        raise UserError(
            f"{file} is damaged, or holds objects that could run code: "
            "save model.state_dict(), not the model."
        ) from error
    for key in "state_dict", "model":
        content = content.get(key, content) if isinstance(content, Mapping) else content
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise UserError(f"{file} is no state dict: save model.state_dict().")
    content = dict(content)
    if all(str(name).startswith("module.") for name in content):
        nn.modules.utils.consume_prefix_in_state_dict_if_present(content, "module.")
    return content


def weights_file(weights: Mapping[str, Tensor]) -> bytes:
    """As safetensors, which takes neither tied nor channels-last tensors as they are."""
    return safetensors.torch.save({name: x.contiguous().clone() for name, x in weights.items()})


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Refuses weights that are not exactly the model's, naming the first few faults."""
    own = model.state_dict()
    needed = [name for name in own if not name.endswith("num_batches_tracked")]
    faults = [f"{name} is missing" for name in needed if name not in weights]
    for name, tensor in weights.items():
        if name not in own:
            faults.append(f"{name} is not in the model")
        elif tensor.shape != own[name].shape:
            faults.append(f"{name} is {list(tensor.shape)}, not {list(own[name].shape)}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"{source} does not fit the model: {'; '.join(faults[:3])}{more}.")
    model.load_state_dict(weights, strict=False)
