"""EK-FAC as the papers write it, a row at a time. It shares no code with the explainer."""

from collections import defaultdict

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def correct_eigenvalues(basis, curvature, damping=0.3):
    """EK-FAC's inverse: the curvature's own diagonal in an orthogonal `basis` [P, P]."""
    eigenvalues = (basis.T @ curvature @ basis).diagonal()
    return basis / (eigenvalues + damping * eigenvalues.mean()) @ basis.T


def arrange(model, layers, bases):
    """Return the block-diagonal basis, with its rows in the order of the model's parameters."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    sizes = [p.numel() for p in trainable.values()]
    index = dict(zip(trainable, torch.arange(sum(sizes)).split(sizes), strict=True))
    order = [
        torch.cat([index[n].view(len(torch.atleast_1d(trainable[n])), -1) for n in layer], 1)
        for layer in layers
    ]
    return torch.block_diag(*bases)[torch.cat([o.flatten() for o in order]).argsort()]


def kronecker(left, right):
    return torch.kron(left.contiguous(), right.contiguous())


def directions(outputs, loss, exact):
    """Return numbers whose gradients' outer products sum to a row's curvature."""
    if not exact:
        return [loss(outputs)]
    size = outputs.numel()
    hessian = torch.autograd.functional.hessian(loss, outputs.detach()).view(size, size)
    values, vectors = torch.linalg.eigh(hessian)
    return list(outputs.flatten() @ vectors * values.clamp_min(0).sqrt())


class Calls(TorchFunctionMode):
    """Notes the weight, the inputs [T, I] and the output of each linear layer and convolution."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if func is F.linear:
            self.seen.append((args[1], args[0].flatten(0, -2).clone(), output, -1))
        elif func is torch.addmm:
            self.seen.append((args[2], args[1].clone(), output, None))
        elif func in (F.conv1d, F.conv2d) and args[6] == 1:
            # Filters that each pick one entry of a patch give the patches.
            units = torch.eye(args[1][0].numel()).to(args[1]).view(-1, *args[1].shape[1:])
            patches = func(args[0], units, None, *args[3:]).movedim(1, -1).flatten(0, -2)
            self.seen.append((args[1], patches, output, 1))
        else:
            return output
        return output.clone()


def textbook_basis(model, shapes, losses, rows, plain=()):
    """Return the basis [P, P]. Layers whose names start with `plain` keep the plain one.

    `losses(row)` runs the model, and returns that row's `directions`.
    """
    covariances = defaultdict(lambda: [0, 0])
    names = {weight: name for name, weight in model.named_parameters() if name in shapes}
    for row in range(rows):
        with Calls() as calls:
            values = losses(row)
        for weight, inputs, output, axis in (call for call in calls.seen if call[0] in names):
            name, sides = names[weight], []
            for value in values:
                (grad,) = torch.autograd.grad(value, output, retain_graph=True, allow_unused=True)
                sides += [] if grad is None else [grad.movedim(axis or -1, -1).flatten(0, -2)]
            has_bias = shapes[name][1] > weight[0].numel()
            factors = [torch.cat(sides), F.pad(inputs.detach(), (0, has_bias), value=1)]
            for side, factor in enumerate(factors if axis else factors[::-1]):
                covariances[name][side] += factor.T @ factor
    bases, layers = [], []
    for name, (height, width) in shapes.items():
        bases.append(torch.eye(height * width).double())
        if name in covariances and not name.startswith(plain):
            bases[-1] = kronecker(*(torch.linalg.eigh(x).eigenvectors for x in covariances[name]))
        alone = height * width == model.get_parameter(name).numel()
        layers.append([name] if alone else [name, name.replace("weight", "bias")])
    return arrange(model, layers, bases)
