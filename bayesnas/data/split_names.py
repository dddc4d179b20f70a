"""The names that people give to the splits of a data set."""

import re
from collections.abc import Collection

from bayesnas.errors import UserError

SPLITS = ("train", "validation", "test")
# Revision 1 knew only these, as whole names.
USUAL = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = USUAL | {
    **dict.fromkeys(("dev", "devel", "development", "validate"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), "held out"),
}
_FILLER = "set|data|dataset|images|imgs|files|split|dir|seg"


def name_splits(names: Collection[str], where: str, revision: int) -> dict[str, str]:
    """Of `names`, the one for each split that is among them, in the order of `SPLITS`."""
    kinds = {name: USUAL.get(name.lower()) for name in names}
    if revision > 1:
        kinds = _with_variants(kinds)
    # Data for evaluation are the test data, unless others are called so.
    held_out = "validation" if "test" in kinds.values() else "test"
    splits = {}
    for split in SPLITS:
        wanted = (split, "held out") if split == held_out else (split,)
        named = [name for name, kind in kinds.items() if kind in wanted]
        if len(named) > 1:
            raise UserError(f"{where} has both {named[0]} and {named[1]}: keep one {split} split.")
        if named:
            splits[split] = named[0]
    return splits


def _with_variants(usual: dict[str, str | None]) -> dict[str, str | None]:
    """A class may be called `test_tube` or `dev`, so a variant counts only among other splits."""
    words = {name: _words(name) for name in usual}
    loose = {name: next(filter(None, map(_WORDS.get, words[name])), None) for name in usual}
    if all(loose.values()) and len(set(loose.values())) == len(loose):
        return loose  # such as `pets_train` and `pets_test`
    plain = {name: kind if len(words[name]) == 1 else None for name, kind in loose.items()}
    return plain if "train" in plain.values() else usual


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = (re.sub(f"({_FILLER})$", "", word.lower()) for word in words)
    return [stem for stem in stems if stem]
