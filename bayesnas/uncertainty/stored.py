"""`posterior.safetensors`: the tuned variance of each weight of a run's `model.pt2`."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import nn

from bayesnas.errors import UserError
from bayesnas.uncertainty.posterior import Posterior

FILE = "posterior.safetensors"
NETWORK = "1."  # in an export, the network comes after the standardisation
MOST_DRAWS = 1000


def encode(posterior: Posterior) -> bytes:
    variances = {
        NETWORK + name: (posterior.scale * variance).cpu().contiguous()
        for name, variance in posterior.variances.items()
    }
    return safetensors.torch.save(variances, {"draws": str(posterior.draws)})


def read(folder: Path, model: nn.Module, places: Mapping[str, str]) -> Posterior:
    """`places` has the name in `model` of each parameter of the export."""
    path, tensors = folder / FILE, model.state_dict()
    if not path.exists():
        raise UserError(f"{folder} has no {FILE}, as its run was not calibrated: drop posterior=.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            draws = int(file.metadata()["draws"])
            variances = {places[name]: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        fits = [v.shape == tensors[name].shape and (v >= 0).all() for name, v in variances.items()]
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError):
        fits = []
    if not (fits and all(fits) and 0 < draws <= MOST_DRAWS):
        raise UserError(f"{path} is damaged, or belongs to another model.pt2.")
    return Posterior(model, variances, draws=draws)
