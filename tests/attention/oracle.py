"""Attention written out from its definition, sharing no code with the library."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import scaled_dot_product_attention

from broadloom.attention import BlockPattern, LocalStride


def defined_mask(pattern, tokens, kv_heads, window=None):
    """Bool [kv heads, tokens, tokens] for one document."""
    g, t, u = torch.arange(kv_heads)[:, None, None], torch.arange(tokens)[:, None], torch.arange(tokens)
    mask = ((u <= t) & (t - u < (window or tokens))).expand(kv_heads, -1, -1)
    if pattern is None:
        return mask
    i, j = t // pattern.block, u // pattern.block
    if isinstance(pattern, BlockPattern):
        return mask & pattern.mask[:, i, j]
    step = max(1, pattern.stride // kv_heads) if pattern.head_step is None else pattern.head_step
    return mask & (
        (i - j < pattern.local_blocks)
        | (j < pattern.sink_blocks)
        | ((j + g * step + pattern.offset) % pattern.stride == 0)
        | (g >= kv_heads - pattern.dense_heads)
    )


def random_blocks(block, blocks, heads, seed=0, share=0.4):
    """Some rows of these masks are empty, and many lack their diagonal."""
    generator = torch.Generator().manual_seed(seed)
    return BlockPattern(block, torch.rand(heads, blocks, blocks, generator=generator) < share)


@dataclass(frozen=True)
class Case:
    pattern: LocalStride | BlockPattern | None
    lengths: int | tuple[int, ...]  # a batch's tokens, or packed documents
    heads: int = 4
    kv_heads: int = 2
    dim: int = 16
    window: int | None = None
    batch: int = 1

    @property
    def packed(self):
        return isinstance(self.lengths, tuple)

    def inputs(self, dtype=torch.float32, device="cpu"):
        """q, k and v as views of one fused product, and a gradient for the output."""
        generator = torch.Generator().manual_seed(0)
        rows = (sum(self.lengths),) if self.packed else (self.batch, self.lengths)
        sizes = [self.heads, self.kv_heads, self.kv_heads, self.heads]
        fused = torch.randn(*rows, sum(sizes), self.dim, generator=generator).to(device, dtype)
        return fused.split(sizes, dim=-2)

    def bounds(self, device="cpu"):
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=device) if self.packed else None

    def mask(self):
        lengths = self.lengths if self.packed else (self.lengths,)
        documents = [defined_mask(self.pattern, length, self.kv_heads, self.window) for length in lengths]
        by_head = torch.stack([torch.block_diag(*masks) for masks in zip(*documents, strict=True)])
        return by_head.repeat_interleave(self.heads // self.kv_heads, dim=0)

    def masked(self, q, k, v, scale=None):
        """Torch's own attention under the whole mask, in the type of its inputs."""
        mask, group = self.mask().to(q.device), self.heads // self.kv_heads
        reads = mask.any(dim=-1, keepdim=True)
        k, v = k.repeat_interleave(group, dim=-2), v.repeat_interleave(group, dim=-2)
        batched = [(x[None] if self.packed else x).transpose(1, 2) for x in (q, k, v)]
        out = scaled_dot_product_attention(*batched, attn_mask=(mask | ~reads)[None], scale=scale) * reads
        return out.transpose(1, 2).reshape(q.shape)


def with_gradients(function, q, k, v, grad_out):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


def seeded_cases(count, seed, longest=200, blocks=(16, 32), dims=(8, 16, 24)):
    """Random patterns with every option, on lengths that fit no block."""
    generator = torch.Generator().manual_seed(seed)

    def pick(*choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    for index in range(count):
        kv_heads, block = pick(1, 2, 3, 4), pick(*blocks)
        stride = LocalStride(
            block=block,
            local_blocks=pick(1, 2, 3),
            stride=pick(1, 2, 3, 4, 5),
            offset=pick(0, 1, 7),
            head_step=pick(None, None, 0, 2),
            dense_heads=pick(0, 0, 1),
            sink_blocks=pick(0, 0, 1, 3),
        )
        table = random_blocks(block, longest // block + 1, pick(1, kv_heads), seed=index)
        long = pick(*range(longest // 2, longest))
        yield Case(
            pattern=(stride, None, stride, table)[index % 4],
            lengths=pick(long, (pick(*range(1, 40)), 0, long, 1, block)),
            heads=kv_heads * pick(1, 2, 3, 4),
            kv_heads=kv_heads,
            dim=pick(*dims),
            window=pick(None, None, pick(*range(1, longest // 2))),
            batch=pick(1, 2),
        )
