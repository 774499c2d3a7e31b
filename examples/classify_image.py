"""Says what an image shows, by a ResNet-18 trained on ImageNet. Needs pillow and huggingface_hub.

Usage: python classify_image.py IMAGE
"""

import json
import sys
from pathlib import Path

from tinsmith import Tensor, nn


class Block:
    def __init__(self, inputs: int, outputs: int) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm(outputs)
        self.downsample = (
            [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm(outputs)] if stride > 1 else []
        )

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + x.sequential(self.downsample)).relu()


class ResNet18:
    """The attributes have the names of the tensors in the published file."""

    def __init__(self) -> None:
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm(64)
        self.layer1 = [Block(64, 64), Block(64, 64)]
        self.layer2 = [Block(64, 128), Block(128, 128)]
        self.layer3 = [Block(128, 256), Block(256, 256)]
        self.layer4 = [Block(256, 512), Block(512, 512)]
        self.fc = nn.Linear(512, 1000)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu().max_pool2d((3, 3), 2, padding=1)
        return self.fc(x.sequential(self.layer1 + self.layer2 + self.layer3 + self.layer4).mean((2, 3)))


def read_image(path: str) -> Tensor:
    """The middle of the image as (1, 3, 224, 224), scaled as in training."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    image = ImageOps.crop(ImageOps.fit(image, (236, 236)), 6)
    pixels = Tensor(image.tobytes()).reshape(1, 224, 224, 3) / 255
    return ((pixels - Tensor([0.485, 0.456, 0.406])) / Tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def main(path: str) -> None:
    from huggingface_hub import hf_hub_download

    image, model = read_image(path), ResNet18()
    nn.state.load_state_dict(model, nn.state.safe_load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    # That repository has no names for ImageNet's classes, and this one does.
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    chances, classes = model(image)[0].softmax().topk(5)
    for chance, number in zip(chances.tolist(), classes.tolist()):
        print(f"{chance:6.1%}  {labels[str(number)]}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
