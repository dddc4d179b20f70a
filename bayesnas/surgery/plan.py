"""A cut as plain data, which turns a fresh instance of a model's class into the smaller one."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from bayesnas.errors import UserError
from bayesnas.modules import copy_model, named_tensors
from bayesnas.surgery.attention import make_narrow, stock_attentions
from bayesnas.surgery.hf_config import configured_modules, entries_of, set_entry
from bayesnas.surgery.normalised import make_plain, normalised_layers
from bayesnas.surgery.stand_ins import Constant, Select

STOCK_LAYERS = (nn.Linear, _ConvNd, _NormBase, nn.GroupNorm, nn.PReLU, nn.Embedding, nn.RNNBase)
"""Their sizes are read off their tensors."""

_ATTRIBUTE = "bayesnas_plan"


@dataclass
class Plan:
    """All keys are dotted names in the model.

    kept: for each tensor that is cut, the indices that stay along each axis that is cut.
    sizes: the attributes that change.
    features: for linear layers that skip some of their inputs, those that they read.
    constants: for the modules of removed branches, the arguments of the `Constant` in their place.
    biases: the layers that get a bias, as a buffer, for the mean of what they lost.
    plain: the layers whose weight or spectral norm is made part of the weight, before all else.
    shapes: what each tensor that is cut has before.
    configs: the entries of Hugging Face configs that change, as in `bert.config.intermediate_size`.
    """

    kept: dict[str, dict[int, list[int]]] = field(default_factory=dict)
    sizes: dict[str, int | list[int]] = field(default_factory=dict)
    features: dict[str, list[int]] = field(default_factory=dict)
    constants: dict[str, dict[str, Any]] = field(default_factory=dict)
    biases: list[str] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    configs: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def of(model: nn.Module) -> "Plan":
        """All that compressions have done to `model`."""
        return Plan.from_json(json.loads(getattr(model, _ATTRIBUTE, "{}")))

    @staticmethod
    def within(model: nn.Module) -> "Plan":
        """As `of`, with the plans of parts that were compressed alone, such as a backbone."""
        plan = Plan()
        for path, module in reversed(list(model.named_modules())):
            if _ATTRIBUTE in vars(module):
                plan = plan.then(Plan.of(module)._renamed(partial(_under, path)))
        return plan

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Plan":
        """JSON has made text of the axes' numbers."""
        plan = Plan(**fields)
        plan.kept = {n: {int(a): x for a, x in axes.items()} for n, axes in plan.kept.items()}
        return plan

    def mark(self, model: nn.Module) -> None:
        """Make this what `of` gives. It is text, so that the model needs nothing of ours for it."""
        vars(model)[_ATTRIBUTE] = json.dumps(asdict(self))

    def part(self, name: str, tensor: Tensor) -> Tensor:
        """What stays of `tensor`, which has the shape of `name` or broadcasts against it."""
        channels_last = tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
        for axis, index in self.kept.get(name, {}).items():
            if axis < tensor.dim() and tensor.shape[axis] > 1:
                picked = torch.tensor(index, dtype=torch.long, device=tensor.device)
                tensor = tensor.index_select(axis, picked)
        return tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor

    def differences(self, model: nn.Module) -> Iterator[str]:
        """What the plan expects and `model` lacks."""
        modules, normalised = (
            dict(model.named_modules(remove_duplicate=False)),
            normalised_layers(model),
        )
        for path in self.plain:
            if path not in normalised:
                yield f"{path} has no weight norm or spectral norm"
        if self.plain:
            model = copy_model(model, share_weights=True)
            for path in set(self.plain) & set(normalised):
                make_plain(model.get_submodule(path))
        tensors = named_tensors(model)
        for name, axes in self.kept.items():
            if name not in tensors:
                yield f"it has no {name}"
            elif (sizes := list(tensors[name].shape)) != self.shapes.get(name, sizes):
                yield f"{name} is {sizes}, but was {self.shapes[name]} before the cut"
            elif any(a >= len(sizes) or max(x, default=0) >= sizes[a] for a, x in axes.items()):
                yield f"{name} is {sizes}, which is too small for the indices that stay"
        for name, value in self.sizes.items():
            path, _, attribute = name.rpartition(".")
            held = vars(modules[path]).get(attribute) if path in modules else None
            if type(held) not in ((list, tuple) if isinstance(value, list) else (int,)):
                yield f"it has no size named {name}"
        for name in self.configs:
            config, entry = _config_entry(model, name)
            if config is None or entry not in entries_of(config):
                yield f"it has no {name}"
        for path in *self.constants, *self.features:
            if path not in modules:
                yield f"it has no module {path}"
        for path in self.biases:
            layer = modules.get(path)
            if not isinstance(layer, nn.Linear | _ConvNd) or layer.bias is not None:
                yield f"{path} is not a linear layer or convolution without a bias"

    @torch.no_grad()
    def apply(self, model: nn.Module) -> nn.Module:
        """Cut `model` in place, and return it. New biases and constants are zero."""
        if difference := next(self.differences(model), None):
            raise UserError(f"The plan does not fit this {type(model).__name__}: {difference}.")
        for path in self.plain:
            make_plain(model.get_submodule(path))
        tensors = named_tensors(model)
        like = next((x for x in tensors.values() if x.is_floating_point()), torch.empty(0))
        for path in stock_attentions(model):
            # PyTorch's fused encoder layer also reads the weights beside its attention.
            beside = any(x.startswith(path.rpartition(".")[0]) for x in self.constants)
            if beside or any(name.startswith(f"{path}.".lstrip(".")) for name in self.kept):
                make_narrow(model, path)
        for name in self.kept:
            tensors[name].data, tensors[name].grad = self.part(name, tensors[name].data), None
        for name, value in self.sizes.items():
            path, _, attribute = name.rpartition(".")
            held = vars(model.get_submodule(path))
            held[attribute] = type(held[attribute])(value)
        for name, number in self.configs.items():
            set_entry(*_config_entry(model, name), number)
        for path, arguments in self.constants.items():
            replaced = model.get_submodule(path)
            model.set_submodule(path, Constant(**arguments).to(like).train(replaced.training))
        for path, index in self.features.items():
            _select(model.get_submodule(path), torch.tensor(index, device=like.device))
        cut = {id(tensors[name]) for name in self.kept}
        for layer in model.modules():
            if isinstance(layer, STOCK_LAYERS) and cut & set(
                map(id, named_tensors(layer).values())
            ):
                _restate(layer)
        for path in self.biases:
            _add_bias(model.get_submodule(path))
        return model

    def then(self, later: "Plan") -> "Plan":
        """The one plan that does what this and `later` do in turn."""
        kept = {name: dict(axes) for name, axes in self.kept.items()}
        constants = {path: dict(given) for path, given in self.constants.items()}
        for name, axes in later.kept.items():
            path, _, leaf = name.rpartition(".")
            if path in constants:
                sizes = enumerate(constants[path]["shape"])
                constants[path]["shape"] = [len(axes.get(a, range(n))) for a, n in sizes]
            elif leaf != "bias" or path not in self.biases:
                own = kept.setdefault(name, {})
                own |= {a: [own[a][i] for i in x] if a in own else x for a, x in axes.items()}
        shapes = later.shapes | self.shapes
        both = Plan(
            kept,
            self.sizes | later.sizes,
            self.features | later.features,
            constants,
            list(dict.fromkeys(self.biases + later.biases)),
            shapes={name: shapes[name] for name in kept if name in shapes},
            configs=self.configs | later.configs,
        ).without(later.constants)
        return replace(
            both, constants=both.constants | later.constants, plain=self.plain + later.plain
        )

    def without(self, paths: Iterable[str]) -> "Plan":
        """For a model that lacks these modules."""
        gone = tuple(f"{path}." for path in paths)
        return self._renamed(lambda name: None if f"{name}.".startswith(gone) else name)

    def _renamed(self, rename: Callable[[str], str | None]) -> "Plan":
        """Entries that get no name are left out."""

        def renamed(entries: Any) -> Any:
            names = {new: old for old in entries if (new := rename(old)) is not None}
            if isinstance(entries, list):
                return list(names)
            return {new: entries[old] for new, old in names.items()}

        return Plan(**{name: renamed(entries) for name, entries in vars(self).items()})


def _under(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


def _config_entry(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, entry = f".{name}".partition(".config.")
    return getattr(configured_modules(model).get(path[1:]), "config", None), entry


def _select(layer: nn.Module, index: Tensor) -> None:
    if isinstance(select := getattr(layer, "select", None), Select):
        select.index = index
    else:
        layer.select = select = Select(index).train(layer.training)
        layer.register_forward_pre_hook(select.before)


def _add_bias(layer: Any) -> None:
    """A buffer adds no parameter, so a budget of parameters stays exact."""
    del layer.bias
    outputs = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
    layer.register_buffer("bias", layer.weight.new_zeros(outputs))


def _restate(layer: Any) -> None:
    # Under a mask of `nn.utils.prune`, `weight` is stale until the next call.
    weight: Any = getattr(layer, "weight_orig", getattr(layer, "weight", None))
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    elif isinstance(layer, _ConvNd):
        sides = weight.shape[0], weight.shape[1] * layer.groups
        layer.out_channels, layer.in_channels = sides[:: -1 if layer.transposed else 1]
    elif isinstance(layer, _NormBase):
        layer.num_features = len(layer.running_mean if layer.running_mean is not None else weight)
    elif isinstance(layer, nn.GroupNorm):
        layer.num_channels = len(weight)
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(weight)
    elif isinstance(layer, nn.Embedding):
        layer.embedding_dim = weight.shape[1]
    elif isinstance(layer, nn.RNNBase):
        layer.input_size = layer.get_parameter("weight_ih_l0").shape[1]
        layer.hidden_size = layer.get_parameter("weight_hh_l0").shape[1]
        layer.flatten_parameters()
