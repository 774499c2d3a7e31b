"""Programs with what training meets besides a model. Each takes a device and a function that may compile its parts."""

import functools

import torch
import torch.nn.functional as F
from torch import nn, optim


def randn(device, *shape):
    """The same numbers on every device."""
    return (
        torch.linspace(0, 1000, torch.Size(shape).numel(), dtype=torch.float64, device="cpu")
        .square()
        .sin()
        .float()
        .reshape(shape)
        .to(device)
    )


def parameters(device):
    return [nn.Parameter(randn(device, 3, 2).t()), nn.Parameter(randn(device, 5))]


def optimizer_steps(kind, device, wrap, **options):
    weights = parameters(device)
    optimizer = kind(weights, **{"lr": 0.1} | options)
    step = wrap(lambda: optimizer.step())
    for scale in (3, -1, 0.1, 0.2):
        for weight in weights:
            weight.grad = weight.detach().cos() * scale
        step()
    return weights, [dict(optimizer.state[weight]) for weight in weights]


def clipping(device, wrap):
    def clip(weights):
        norms = [nn.utils.clip_grad_norm_(weights, 1.0, p, foreach=True) for p in (torch.inf, 2, 1.5)]
        nn.utils.clip_grad_value_(weights, 0.2, foreach=True)
        return norms

    weights = parameters(device)
    for weight in weights:
        weight.grad = weight.detach() * 3
    return wrap(clip)(weights), [weight.grad for weight in weights]


def foreach(device, wrap):
    def program(xs, ys):
        results = [torch._foreach_pow(2, xs), torch._foreach_frac(xs), torch._foreach_max(xs)]
        results += [torch._foreach_addcdiv(xs, xs, ys, [2, 0.5]), torch._foreach_lerp(xs, ys, [0.1, 0.7])]
        results += [torch._foreach_sub(xs, ys, alpha=3), torch._foreach_mul(xs, ys[0].sum())]
        results += [torch._foreach_minimum(xs, 0.3), torch._foreach_maximum(xs, ys)]
        torch._foreach_copy_(ys, xs)
        torch._foreach_zero_(xs)
        return results

    xs, ys = [randn(device, 2, 3), randn(device, 4)], [randn(device, 2, 3) + 2, randn(device, 4) + 2]
    return wrap(program)(xs, ys), xs, ys


def fused_step_after_scaling(device, wrap):
    """The second step overflows, and changes nothing but the scale."""

    def step(weights, gradients, means, squares, peaks, count, scale, streak):
        found = torch.zeros_like(scale)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, scale.reciprocal())
        settings = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": True, "maximize": False}
        torch._fused_adamw_(weights, gradients, means, squares, peaks, [count], lr=0.1, found_inf=found, **settings)
        torch._amp_update_scale_(scale, streak, found, 4.0, 0.5, 2)

    state = [[randn(device, 4).abs() + i] for i in range(4)]
    scale, streak = torch.tensor(8.0, device=device), torch.tensor(0, dtype=torch.int32, device=device)
    step, scales = wrap(step), []
    for count, factor in enumerate((1, torch.inf, 3, 4), 1):
        step(state[0], [randn(device, 4).cos() * factor], *state[1:], scale.new_tensor(count), scale, streak)
        scales.append(scale.clone())
    return state, scales


def with_gradients(function, *operands):
    result = function(*[x.requires_grad_(x.is_floating_point()) for x in operands])
    return result, torch.autograd.grad(result.sin().sum(), [x for x in operands if x.requires_grad])


def weight_norm(device, wrap):
    def normed(v, first, last):
        return torch._weight_norm(v, first, 0) + torch._weight_norm(v, last, 2)

    return with_gradients(wrap(normed), randn(device, 3, 2, 4), randn(device, 3, 1, 1) + 2, randn(device, 1, 1, 4))


def grid_sample(device, wrap):
    def warp(volume, theta, grid):
        plane = F.grid_sample(volume[:, :, 0], F.affine_grid(theta, (2, 3, 3, 3), False), "bicubic", "border", False)
        return F.grid_sample(volume, grid, align_corners=True) + plane.unsqueeze(2)

    return with_gradients(
        wrap(warp), randn(device, 2, 3, 2, 4, 5), randn(device, 2, 2, 3), randn(device, 2, 2, 3, 3, 3)
    )


def image_tokens(device, wrap):
    def insert(text, image):
        return text.masked_scatter(text[:, :1] > 0, image)

    return with_gradients(wrap(insert), randn(device, 6, 3), randn(device, 7, 3))


def distances(device, wrap):
    def spread(points, centers):
        return torch.cdist(points, points).sum(-1) + torch.cdist(points, centers, 1).amin(-1) + F.pdist(centers, 3)

    return with_gradients(wrap(spread), randn(device, 2, 3, 4), randn(device, 3, 4).cos())


def experts(device, wrap):
    def mixture(tokens, router, matrices):
        shares, chosen = (tokens @ router).softmax(-1).topk(2)
        in_order, order = chosen.flatten().sort(stable=True)
        ends = in_order.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = torch._grouped_mm(tokens[order // 2].bfloat16(), matrices.bfloat16().mT, ends).float()
        mixed = torch.zeros_like(tokens).index_add(0, order // 2, rows * shares.flatten()[order, None])
        return mixed + F.one_hot(chosen, 8).sum(1)

    return with_gradients(wrap(mixture), randn(device, 12, 8), randn(device, 8, 4), randn(device, 4, 8, 8))


def steps(kind, **options):
    return functools.partial(optimizer_steps, kind, **options)


PROGRAMS = {
    each.__name__: each
    for each in (
        clipping,
        foreach,
        fused_step_after_scaling,
        weight_norm,
        grid_sample,
        image_tokens,
        distances,
        experts,
    )
}
PROGRAMS |= {
    "adamw": steps(optim.AdamW),
    "adam foreach": steps(optim.Adam, foreach=True, amsgrad=True),
    "sgd foreach": steps(optim.SGD, foreach=True, momentum=0.9, nesterov=True),
    "adamw fused": steps(optim.AdamW, fused=True, weight_decay=0.3),
    "adam fused": steps(optim.Adam, fused=True, weight_decay=0.3, amsgrad=True, maximize=True, betas=(0.8, 0.6)),
    "sgd fused": steps(optim.SGD, fused=True, weight_decay=0.3, momentum=0.9, dampening=0.2),
}
