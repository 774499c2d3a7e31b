"""Training steps of ResNet-50 and of BERT base on 128 tokens, with their optimizers, for scaling.py."""

from collections.abc import Callable
from typing import Any

from tinsmith import Tensor, nn

Step = Callable[[], object]


def stepper(loss: Callable[[], Tensor], optimizer: Any, state: Any) -> Step:
    Tensor.realize(*nn.state.get_parameters(state))

    def step() -> None:
        with Tensor.train():
            optimizer.zero_grad()
            value = loss()
            value.backward()
            value.realize(*optimizer.schedule_step(), *nn.state.get_parameters(state))

    return step


class Convolution:
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Bottleneck:
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.path = [
            Convolution(inputs, width, 1),
            Convolution(width, width, 3, stride),
            Convolution(width, 4 * width, 1),
        ]
        self.shortcut = [Convolution(inputs, 4 * width, 1, stride)] if inputs != 4 * width else []

    def __call__(self, x: Tensor) -> Tensor:
        narrow, spread, widen = self.path
        return (widen(spread(narrow(x).relu()).relu()) + x.sequential(self.shortcut)).relu()


def resnet50(batch: int, depth: int) -> Step:
    stem, head, blocks, inputs = Convolution(3, 64, 7, 2), nn.Linear(2048, 1000), [], 64
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for i in range(min(count, depth)):
            blocks.append(Bottleneck(inputs, width, 2 if i == 0 and width > 64 else 1))
            inputs = 4 * width
    images, labels = Tensor.randn(batch, 3, 224, 224), Tensor.randint(batch, high=1000)

    def loss() -> Tensor:
        x = stem(images).relu().max_pool2d(3, 2, padding=1).sequential(blocks)
        return head(x.mean((2, 3))).sparse_categorical_crossentropy(labels)

    model = [stem, blocks, head]
    return stepper(loss, nn.optim.SGD(nn.state.get_parameters(model), 1e-3, momentum=0.9), [model, images, labels])


class Encoder:
    def __init__(self) -> None:
        self.projections, self.out = [nn.Linear(768, 768) for _ in range(3)], nn.Linear(768, 768)
        self.up, self.down, self.norms = (
            nn.Linear(768, 3072),
            nn.Linear(3072, 768),
            [nn.LayerNorm(768) for _ in range(2)],
        )

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = (each(x).reshape(len(x), 128, 12, 64).transpose(1, 2) for each in self.projections)
        attended = q.scaled_dot_product_attention(k, v, dropout_p=0.1).transpose(1, 2).reshape(x.shape)
        x = self.norms[0](x + self.out(attended).dropout(0.1))
        return self.norms[1](x + self.down(self.up(x).gelu()).dropout(0.1))


def bert(batch: int, depth: int) -> Step:
    words, places, norm = nn.Embedding(30522, 768), Tensor.randn(128, 768), nn.LayerNorm(768)
    layers, transform = [Encoder() for _ in range(depth)], nn.Linear(768, 768)
    tokens, labels = (Tensor.randint(batch, 128, high=30522) for _ in range(2))

    def loss() -> Tensor:
        x = norm(words(tokens) + places).dropout(0.1).sequential(layers)
        return (transform(x).gelu().layernorm() @ words.weight.T).sparse_categorical_crossentropy(labels)

    model = [words, places, norm, layers, transform]
    return stepper(loss, nn.optim.AdamW(nn.state.get_parameters(model), 1e-4), [model, tokens, labels])


MODELS = {"resnet50": resnet50, "bert": bert}
