"""Hugging Face models, by their name on the Hub or their folder. No code of theirs is ever run."""

import inspect
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bayesnas.errors import UserError
from bayesnas.models.blueprint import Blueprint, Shape, building
from bayesnas.models.known_classes import Names, imagenet_names

CLASSIFIER, WRITER = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
IMAGE_CLASSIFIER = "AutoModelForImageClassification"
BILINEAR = 2  # Pillow's number for it


def read_config(name: str | None, arguments: dict[str, Any]) -> Any:
    """`arguments` replace entries of the model's own."""
    if not name:
        raise UserError("model=hf needs model.name: a name on the Hugging Face Hub, or a folder.")
    if "trust_remote_code" in arguments:
        raise UserError(
            "model=hf never runs a model's own code. If you trust it, load it in a function of "
            "yours, or pass it to bayesnas.compress.compress."
        )
    config = _read("AutoConfig", name)
    if unknown := [key for key in arguments if not hasattr(config, key)]:
        raise UserError(f"model.arguments has {unknown[0]}, which the config of {name} lacks.")
    config.update(arguments)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantised: compress the model that it was made from.")
    # These may name a kernel on the Hub, which is code too.
    config._attn_implementation = config._experts_implementation = None
    return config


def read_tokenizer(name: str, config: Any) -> Any:
    """One that pads, and knows how many tokens the model takes."""
    tokenizer = _read("AutoTokenizer", name, config=config)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{name} has no tokenizer: save one there with its save_pretrained.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config, "pad_token_id", None) is None:  # a decoder classifies its last real token
        config.pad_token_id = tokenizer.pad_token_id
    if (most := getattr(config, "max_position_embeddings", 0)) > 0:
        tokenizer.model_max_length = min(tokenizer.model_max_length, most)
    return tokenizer


def drop_unused_inputs(tokenizer: Any, model: nn.Module) -> None:
    """Or an exported file would ask for them. `init_kwargs` is what the tokenizer saves."""
    taken = inspect.signature(model.forward).parameters
    names = [name for name in tokenizer.model_input_names if name in taken]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names


def read_image_processor(name: str) -> Any:
    return _read("AutoImageProcessor", name)


def pretrained_model(kind: str, name: str, config: Any) -> tuple[nn.Module, list[str]]:
    """In float32, with the names of the tensors that the checkpoint had no fitting values for."""
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True, "weights_only": True}
    model, found = _read(kind, name, config=config, dtype=torch.float32, **options)
    new = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    return model, sorted(new)


def new_model(kind: str, config: Any) -> nn.Module:
    with building(config.model_type):
        auto = getattr(_transformers(), kind)
        return auto.from_config(config, trust_remote_code=False, dtype=torch.float32).eval()


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label[row]) for row in range(config.num_labels)]


def name_outputs(config: Any, classes: list[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: row for row, name in enumerate(classes)}


def image_blueprint(
    name: str | None, arguments: dict[str, Any], pretrained: bool, side: int | None
) -> Blueprint:
    usual, processor = read_config(name, arguments), read_image_processor(str(name))
    sides, framing = _sides_and_framing(processor)
    has_head = any("ImageClassification" in kind for kind in usual.architectures or ())
    labels = labels_of(usual) if has_head else []

    def build(shape: Shape, classes: int) -> nn.Module:
        config = read_config(name, arguments)
        config.num_labels = classes
        if pretrained:
            return pretrained_model(IMAGE_CLASSIFIER, str(name), config)[0]
        return new_model(IMAGE_CLASSIFIER, config)

    def class_names() -> Names:
        names = [[label, *label.split(",")] for label in labels]
        imagenet = imagenet_names(len(labels))
        return imagenet if imagenet and imagenet[0][2] == names[0][1] else names

    # The processor scales bytes, and the data are from 0 to 1.
    unit = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    normalises = getattr(processor, "do_normalize", False)
    moments = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    mean, std = ((torch.tensor(x).reshape(-1) / unit).tolist() for x in moments)
    shape = (getattr(usual, "num_channels", 3), *((side, side) if side else sides))
    trained_classes = len(labels) if pretrained else None
    return Blueprint(build, shape, mean, std, trained_classes, framing, class_names)


def _sides_and_framing(processor: Any) -> tuple[tuple[int, int], dict[str, Any]]:
    size, resample = dict(processor.size), getattr(processor, "resample", BILINEAR)
    edge = size.get("shortest_edge")
    resized = (edge, edge) if edge else (size["height"], size["width"])
    sides, kept = resized, getattr(processor, "crop_pct", None) or 1.0
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        sides, kept = (crop["height"], crop["width"]), crop["height"] / resized[0]
    interpolation = "bilinear" if resample == BILINEAR else "bicubic"
    return sides, {"crop_pct": min(kept, 1.0), "interpolation": interpolation, "squash": not edge}


def _read(kind: str, name: str, **options: Any) -> Any:
    auto, folder = getattr(_transformers(), kind), Path(name).expanduser()
    if name.startswith(("/", ".", "~")) and not folder.is_dir():
        raise UserError(f"model.name={name} is no folder.")
    with building(name):
        try:
            place = str(folder) if folder.is_dir() else name
            return auto.from_pretrained(place, trust_remote_code=False, **options)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise UserError(f"{name} needs code of its own, which model=hf never runs.") from error


def _transformers() -> Any:
    if find_spec("transformers") is None:
        raise UserError("Hugging Face models need another package: pip install transformers")
    import transformers

    transformers.logging.set_verbosity_error()  # what it warns of is checked, and said in a line
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
