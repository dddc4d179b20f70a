"""ImageNet's training augmentation, by timm: a random resized crop, a mirror and colour jitter."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bayesnas.data.images import upright
from bayesnas.data.loader import Loaders, TrainingLoader
from bayesnas.data.stream import Stream, cpus_of_a_rank
from bayesnas.devices import sent
from bayesnas.errors import UserError

MOST_WORKERS = 16


class PhotoLoader(TrainingLoader):
    """Worker processes decode the files. A sample's seed is the same whichever reads it."""

    def starting_at(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        assert isinstance(self.inputs, Stream)
        rows, seed = self.own_rows(index), int(torch.randint(2**31, ()))
        files = [self.inputs.files[row] for row in self.inputs.rows.tolist()]
        workers = min(MOST_WORKERS, max(1, cpus_of_a_rank() - 1))
        batches = DataLoader(
            _Photos(files, self.dataset.shape, seed),
            sampler=rows.tolist(),
            batch_size=None,
            num_workers=workers,
            pin_memory=self.targets.is_cuda,
            generator=torch.Generator(),
        )
        return map(self._finished, batches, rows)

    def _finished(self, images: Tensor | UserError, rows: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(images, UserError):
            raise images
        images, rows = (sent(x, self.targets.device) for x in (images, rows))
        return self.with_cutout(self.standardise(images / 255)), self.targets[rows]


def with_photo_training(loaders: Loaders) -> Loaders:
    """The training samples must be a stream of files."""
    old = loaders.train
    options = {"augmentation": old.augmentation, "rank": old.rank, "ranks": old.ranks}
    new = PhotoLoader(old.dataset, old.batch_size, old.targets.device, **options)  # type: ignore[arg-type]
    return loaders._replace(train=new)


class _Photos(Dataset[Tensor | UserError]):
    def __init__(self, files: list[str], shape: tuple[int, ...], seed: int) -> None:
        from timm.data import create_transform

        self.files, self.seed, self.mode = files, seed, "L" if shape[0] == 1 else "RGB"
        self.transform = create_transform((shape[1], shape[2]), is_training=True, normalize=False)

    def __getitem__(self, rows: list[int]) -> Tensor | UserError:
        """An error is returned, as a worker's would reach the user inside a traceback."""
        try:
            return torch.stack([self._sample(row) for row in rows])
        except UserError as error:
            return error

    def _sample(self, row: int) -> Tensor:
        random.seed(seed := self.seed + row)
        torch.default_generator.manual_seed(seed)
        return self.transform(upright(self.files[row], self.mode))
