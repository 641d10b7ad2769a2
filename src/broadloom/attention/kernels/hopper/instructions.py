"""What Gluon lacks, or spells differently from one release to the next."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps of one role


@gluon.constexpr_function
def _scaling(count: int) -> str:
    """Operands: a thread's results, its values, and a factor for each. They lie in two rows, two at a time."""
    upper, lower = f"${2 * count}", f"${2 * count + 2}"
    products = "".join(f"mul.f32 ${index}, ${index}, {lower if index & 2 else upper};" for index in range(count))
    return f"""{{
        .reg .pred ones;
        setp.eq.f32 ones, {upper}, 1.0;
        setp.eq.and.f32 ones, {lower}, 1.0, ones;
        vote.sync.all.pred ones, ones, -1;
        @ones bra.uni done;
        {products}
        done:
    }}"""


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=r"] * count + [str(index) for index in range(count)] + ["r"] * count)


@gluon.jit
def scale_unless_ones(product: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Scales a product's rows. A warp whose factors are all 1 skips the work."""
    COUNT: gl.constexpr = product.shape[1] // 2
    operands = [product, gl.convert_layout(factors, gl.SliceLayout(1, product.type.layout))[:, None]]
    return gl.inline_asm_elementwise(_scaling(COUNT), _in_place(COUNT), operands, gl.float32, is_pure=False, pack=COUNT)
