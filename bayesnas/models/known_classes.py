"""Which of a data set's classes a pretrained head has a row for."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

Names = list[list[str]]  # all the names of each row


def imagenet_names(rows: int) -> Names:
    """Each row's WordNet id and synonyms, if an edition of ImageNet has that many classes."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if (subset := infer_imagenet_subset({"num_classes": rows})) is None:
        return []
    info = ImageNetInfo(subset)
    pairs = zip(info.label_names(), info.label_descriptions(), strict=True)
    return [[identifier, synonyms, *synonyms.split(",")] for identifier, synonyms in pairs]


def wordnet_id(name: str) -> str | None:
    """Folders are often named as `n02085620-Chihuahua`."""
    found = re.match(r"n\d{8}(?!\d)", name)
    return found[0] if found else None


def known_rows(names: Names, classes: Sequence[str]) -> list[int | None]:
    """Each class's row. A name of two rows has none, nor have two classes with one row."""
    owners: dict[str, set[int]] = defaultdict(set)
    for row, synonyms in enumerate(names):
        for name in synonyms:
            owners[_plain(name)].add(row)
    found = [owners[wordnet_id(name) or _plain(name)] for name in classes]
    rows = [min(own) if len(own) == 1 else None for own in found]
    claims = Counter(rows)
    return [row if claims[row] == 1 else None for row in rows]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().casefold()
