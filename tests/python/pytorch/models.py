"""Small ResNet-18 and GPT-2 models, and ten steps of training."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first = [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))
        shrink = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.skip = nn.Sequential(*shrink)

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y.relu_()


class ResNet18(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        for stride in (1, 2, 2, 2):
            layers += [Block(width, width * stride, stride), Block(width * stride, width * stride, 1)]
            width *= stride
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.layers(images), labels)


class GPT2(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"vocab_size": 97, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        self.model = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


def make(name):
    """A model, a batch and the optimizer to use."""
    torch.manual_seed(0)
    if name == "gpt2":
        return GPT2(), [torch.randint(97, (2, 16))], lambda parameters: torch.optim.AdamW(parameters, 1e-3)
    batch = [torch.randn(8, 3, 48, 48), torch.randint(10, (8,))]
    return ResNet18(4), batch, lambda parameters: torch.optim.SGD(parameters, 1e-4, momentum=0.9)


def losses(model, batch, make_optimizer):
    optimizer, seen = make_optimizer(model.parameters()), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen


def encoder(**options):
    """A transformer in eval mode, where PyTorch has ops for whole layers, and the inputs of `encode`."""
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options), 1)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    padding = torch.tensor([[False, False, False], [False, False, True]])
    return model.eval(), (torch.randn(2, 3, 8), padding, torch.ones(3, 3, dtype=torch.bool).triu(1))


@torch.no_grad()
def encode(model, x, padding, later):
    attention = model.layers[0].self_attn
    return (
        model(x),
        model(x, later),
        model(x, src_key_padding_mask=padding)[:, :2],
        attention(x, x, x, padding),
        attention(x, x, x, attn_mask=later, need_weights=False)[0],
    )
