import torch
import triton
import triton.language as tl


@triton.jit
def doubled(given, made, size, WIDTH: tl.constexpr):
    places = WIDTH * tl.program_id(0) + tl.arange(0, WIDTH)
    inside = places < size
    values = tl.load(given + places, mask=inside)
    tl.store(made + places, values + values, mask=inside)


def double(x):
    made = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    doubled[lambda meta: (triton.cdiv(x.numel(), meta["WIDTH"]),)](
        x.contiguous(), made, x.numel(), 512
    )
    return made


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, tangent):
        return double(tangent)
