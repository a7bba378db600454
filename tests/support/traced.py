"""A program for `memfit run`, with one function for each kind of aliasing."""

import contextlib

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.two_tensor import TwoTensor

import memfit


def complex_views(pairs):
    return torch.view_as_complex(pairs), torch.view_as_complex(pairs)


def mutated_input(weight, total):
    total.add_(1)
    return weight @ weight


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.register_buffer("calls", torch.zeros(4))

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


def aliased_output(weight):
    product = weight @ weight
    return product, product.view(-1)


def subclass(pair):
    return pair @ pair


def failing(total):
    return total.mul_(2) + 1


class Halves(nn.Sequential):
    def forward(self, x, counts):
        counts += 1
        for layer in self:
            x = torch.tanh(layer(x))
        x = x.sort().values
        torch._dynamo.graph_break()
        return x.square().mean()


def refuse(graph, inputs):
    raise NotImplementedError


def main():
    for is_training in (True, False):
        weight = torch.ones(4, 4, requires_grad=is_training)
        pair = TwoTensor(torch.ones(4, 4), torch.ones(4, 4)).requires_grad_(is_training)
        for function, *arguments in [
            (complex_views, torch.ones(4, 2, requires_grad=is_training)),
            (mutated_input, weight, torch.zeros(4)),
            (Counting().requires_grad_(is_training), weight),
            (aliased_output, weight),
            (subclass, pair),
        ]:
            result = torch.compile(function)(*arguments)
            first = result[0] if isinstance(result, tuple) else result
            if is_training and function is not complex_views:
                first.backward(torch.ones_like(first))
    with contextlib.suppress(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(failing, backend=aot_autograd(fw_compiler=refuse))(torch.ones(4))

    model = memfit.fit(Halves(*(nn.Linear(32, 32) for _ in range(6))), 0.0, optimizer=[])
    for _ in range(4):
        model(torch.ones(512, 32), torch.zeros(4)).backward()
    print(
        memfit.plan_of(model).peak_bytes,
        torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"],
    )
    torch.ones(2**30)


if __name__ == "__main__":
    main()
