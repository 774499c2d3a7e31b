"""Data-parallel training on Fashion-MNIST: `mpirun -n 2 python train_parallel.py` prints the losses of one process.

Usage: train_parallel.py [STEPS [CHECKPOINT]]. Any number of ranks can go on from a checkpoint.
"""

import sys
from pathlib import Path

from tinsmith import Context, Tensor, TinyJit, Variable, distributed, nn

BATCH = 120


class Model:
    def __init__(self) -> None:
        self.convs = [nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)]
        self.head = nn.Linear(32 * 7 * 7, 10)

    def __call__(self, images: Tensor) -> Tensor:
        x = images / 255
        for conv in self.convs:
            x = conv(x).max_pool2d().relu()
        return self.head(x.flatten(1))


def main(steps: int, checkpoint: Path | None) -> None:
    distributed.init()
    rank, share = distributed.rank(), BATCH // distributed.world_size()
    Tensor.manual_seed(rank)  # each rank has its own random numbers, and training starts from rank 0's weights
    images, labels, _, _ = nn.datasets.mnist(fashion=True)
    model, steps_done = Model(), Tensor([0])
    optimizer = nn.optim.Adam(nn.state.get_parameters(model), lr=0.002)
    state = nn.state.get_state_dict([optimizer, steps_done])
    if rank == 0 and checkpoint and checkpoint.exists():
        nn.state.load_state_dict(state, nn.state.safe_load(checkpoint), verbose=False)
    distributed.copy_from_first_rank(list(state.values()))

    @TinyJit
    @Context(TRAINING=1)
    def train_step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(x).cross_entropy(y).backward()
        distributed.average_gradients(optimizer.params)
        return distributed.all_reduce(loss, "mean").realize(*optimizer.schedule_step())

    where = Variable("start", 0, len(images) - share)
    for step in range(int(steps_done.item()), steps):
        start = where.bind(step % (len(images) // BATCH) * BATCH + rank * share)
        loss = train_step(images[start : start + share], labels[start : start + share])
        if rank == 0 and step % 5 == 0:
            print(f"step {step:4}   loss {loss.item():.4f}")
    if rank == 0 and checkpoint:
        steps_done.assign([steps])
        nn.state.safe_save(state, checkpoint)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200, Path(sys.argv[2]) if len(sys.argv) > 2 else None)
