"""How many kernels the CUDA path launches, and how many variants of them Triton must compile."""

import torch

from bayesnas.search import Budget, Network, search, space
from bayesnas.settings import Training
from tests.devices import stand_in
from tests.devices.harness import (
    GPU,
    become_a_gpu_machine,
    counted_kernels,
    on_stand_in,
    steps_that_never_wait,
)
from tests.kernels.triton_tools import needs_triton
from tools.benchmarks import steps
from tools.benchmarks.gated_training import gated_trainer


def launches_of_a_step(cells, precision):
    """Ours and the plain supernet's, with the optimiser's."""
    case = steps.Case("darts", 2, cells, 4, 4, 0)
    supernet, *batch = steps.setup(case, GPU)
    found = []
    for model in (supernet, steps.plain_copy(case, supernet)[0]):
        trainer = gated_trainer(model, [batch], Training(epochs=2, precision=precision))
        with counted_kernels():
            if model is supernet:
                trainer.train(1)  # which makes its tables
            assert trainer.stage
            with stand_in.counting() as counts:
                trainer.train(trainer.step + 1)
        found.append(counts.launches.total())
    return found


def variants_of_a_search():
    """With the usual widths and nodes, in bfloat16 for its steps and float32 for its curvature."""
    supernet = space("darts", (3, 8, 8), 10, cells=3)
    batches = [(torch.randn(size, 3, 8, 8), torch.randint(10, (size,))) for size in (16, 3)]
    options = {"network": Network(3, 16), "budget": Budget(params=0.2), "validation": batches[1:]}
    with counted_kernels() as variants, steps_that_never_wait():
        found = search(supernet, batches, epochs=2, cycles=2, curvature_samples=3, **options)
    assert found.params < found.dense.params / 4
    return [name for name, _ in variants]


@needs_triton
def test_a_supernet_step_launches_a_third_of_the_plain_ones_kernels():
    ours, plain = on_stand_in(launches_of_a_step, 3, "32")
    assert ours <= plain / 3


@needs_triton
def test_a_search_compiles_few_variants_and_its_fused_steps_never_wait():
    variants = on_stand_in(variants_of_a_search)
    assert len(set(variants)) == 9
    assert len(variants) <= 20


if __name__ == "__main__":
    become_a_gpu_machine()
    for precision in ("32", "bf16-mixed"):
        print(f"a step in {precision}, ours and plain:", launches_of_a_step(8, precision))
    print("variants:", len(variants_of_a_search()))
