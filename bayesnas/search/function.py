"""`search`, for every kind of space."""

from dataclasses import fields
from typing import Any

from torch import nn

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.progress import showing_progress
from bayesnas.engine.workload import sort_keywords
from bayesnas.models.blocks.space import BlockSpace
from bayesnas.search.block_search import BlockSearch
from bayesnas.search.own_model import OwnSearch
from bayesnas.search.result import SearchResult
from bayesnas.search.settings import SearchSettings
from bayesnas.task import Batches
from bayesnas.train.block_recipe import block_defaults


def search(
    model: nn.Module | BlockSpace,
    batches: Batches,
    *,
    progress: bool | None = None,
    **keywords: Any,
) -> SearchResult:
    """Search a copy of `model`: yours with `Choice`s in it, or a built-in `space`.

    The keywords are the fields of `SearchSettings`, and `loss`, `optimizer`, `schedule`,
    `validation` and `score`.

    result = search(space("darts", (3, 32, 32), 10), loader, budget=Budget(params=3e6), epochs=3)
    """
    kind: Any = OwnSearch
    if isinstance(model, BlockSpace):
        names = block_defaults().keys() & {item.name for item in fields(SearchSettings)}
        kind, keywords = BlockSearch, {name: block_defaults()[name] for name in names} | keywords
    settings, customs = sort_keywords(SearchSettings, keywords)
    given = model if isinstance(model, nn.Module) else None
    with Hardware(settings, given).isolated() as hardware:
        prepared = kind(model, batches, settings, hardware, customs)
        with showing_progress("search", progress) as observer:
            found = prepared.run(observer)
            observer.log(str(found.verdict))
            return found
