"""Which stem a network of cells needs for its data."""

from bayesnas.errors import UserError

LARGEST_SMALL_IMAGE = 64  # pixels a side


def stem_for(shape: tuple[int, ...]) -> str:
    """Large images get the stem that shrinks them eightfold."""
    if len(shape) != 3:
        raise UserError(
            f"The samples are 1-D signals of shape {list(shape)}, and searched cells take only "
            "images: for signals, use space=blocks."
        )
    return "small" if min(shape[1:]) <= LARGEST_SMALL_IMAGE else "imagenet"
