"""Trains the network of train_fashion.c on Fashion-MNIST, then tests it on images that it has not seen."""

import sys
from itertools import pairwise

from tinsmith import Context, Tensor, TinyJit, nn

BATCH, STEPS, TEST_BATCH, PEAK_RATE = 128, 800, 500, 0.005
CHANNELS = [1, 32, 64, 64]


class Model:
    def __init__(self) -> None:
        self.filters = [Tensor.kaiming_uniform(after, before, 3, 3) for before, after in pairwise(CHANNELS)]
        self.norms = [nn.BatchNorm(channels) for channels in CHANNELS[1:]]
        self.head = nn.Linear(CHANNELS[-1] * 7 * 7, 10)

    def __call__(self, images: Tensor) -> Tensor:
        x = images / 255
        for i, (weight, norm) in enumerate(zip(self.filters, self.norms)):
            x = x.conv2d(weight, padding=1)
            x = norm(x.max_pool2d() if i < 2 else x).relu()
        return self.head(x.flatten(1))


def main() -> None:
    Tensor.manual_seed(0)
    images, labels, test_images, test_labels = nn.datasets.mnist(fashion=True)
    model = Model()
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))

    @TinyJit
    @Context(TRAINING=1)
    def train_step(rate: Tensor) -> Tensor:
        optimizer.lr.assign(rate)
        optimizer.zero_grad()
        picks = Tensor.randint(BATCH, high=images.shape[0])
        loss = model(images[picks]).cross_entropy(labels[picks], label_smoothing=0.1).backward()
        return loss.realize(*optimizer.schedule_step())

    for step in range(1, STEPS + 1):
        progress = step / STEPS
        loss = train_step(Tensor([PEAK_RATE * min(progress / 0.1, (1 - progress) / 0.9)]))
        if step % 20 == 0:
            print(f"\rstep {step:4} of {STEPS}   loss {loss.item():.3f}", end="", file=sys.stderr)
    print(file=sys.stderr)

    batches = zip(test_images.split(TEST_BATCH), test_labels.split(TEST_BATCH))
    right = sum((model(x).argmax(1) == y).sum().item() for x, y in batches)
    print(f"test accuracy {right / test_labels.shape[0]:.1%}")


if __name__ == "__main__":
    main()
