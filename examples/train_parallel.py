"""Data-parallel training on Fashion-MNIST: `mpirun -n 2 python train_parallel.py` prints the losses of one process.

Usage: train_parallel.py [STEPS [CHECKPOINT]]. Any number of ranks can go on from a checkpoint.
"""

import sys
from pathlib import Path

from tinsmith import Context, Tensor, TinyJit, Variable, distributed, nn

BATCH, SAVE_EVERY = 120, 50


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
    distributed.seed_each_rank(0)
    images, labels, _, _ = nn.datasets.mnist(fashion=True)
    model, steps_done = Model(), Tensor([0])
    optimizer = nn.optim.Adam(nn.state.get_parameters(model), lr=0.002)
    distributed.copy_from_first_rank(optimizer.params)
    distributed.split_state(optimizer)
    state = {"model": model, "optimizer": optimizer, "steps_done": steps_done}
    if checkpoint and checkpoint.exists():
        distributed.load_checkpoint(state, checkpoint)

    @TinyJit
    @Context(TRAINING=1)
    def train_step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(x).cross_entropy(y).backward()
        distributed.average_gradients(optimizer.params)
        return distributed.all_reduce(loss, "mean").realize(*optimizer.schedule_step())

    where = Variable("start", 0, len(images) - BATCH)
    for step in range(int(steps_done.item()), steps):
        start = where.bind(step % (len(images) // BATCH) * BATCH)
        loss = train_step(*(distributed.own_share(data[start : start + BATCH]) for data in (images, labels)))
        if distributed.rank() == 0 and step % 5 == 0:
            print(f"step {step:4}   loss {loss.item():.4f}")
        if checkpoint and ((step + 1) % SAVE_EVERY == 0 or step + 1 == steps):
            steps_done.assign([step + 1])
            distributed.save_checkpoint(state, checkpoint)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200, Path(sys.argv[2]) if len(sys.argv) > 2 else None)
