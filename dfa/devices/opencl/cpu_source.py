"""The text of the CPU's kernel. It has a tile for every shape, so no size or other number is compiled in."""

from collections.abc import Iterator
from itertools import product

from dfa.devices.opencl.cpu_shape import CpuShape
from dfa.devices.opencl.cpu_winograd import POINTS, SUMMED_ROWS
from dfa.devices.opencl.source import instance, kernel_text


def cpu_text(shape: CpuShape, rounds: bool) -> str:
    parts = [kernel_text("cpu_vectors.cl", *(["cpu_bf16.cl"] if rounds else []), "cpu_product.cl")]
    parts += [*_panels(shape, rounds), kernel_text("cpu_matmul.cl")]
    if shape.skips_zeros:
        parts += [kernel_text("cpu_zeros.cl"), *_bands(shape), kernel_text("cpu_sparse.cl")]
    parts.append(kernel_text("cpu_pooled.cl", "cpu_spread.cl"))
    parts += [kernel_text("cpu_rows.cl"), "#if TENSORS || IMAGES", kernel_text("cpu_small_product.cl"), "#endif"]
    parts += ["#if TENSORS", kernel_text("cpu_attention.cl"), "#endif"]
    winograd = kernel_text("cpu_winograd.cl", "cpu_winograd_gradient.cl")
    parts += ["#if IMAGES", instance(winograd, {"POINTS": POINTS, "SUMMED_ROWS": SUMMED_ROWS}), "#endif"]
    return "\n".join([*parts, kernel_text("cpu_team.cl", "cpu_mail.cl", "cpu.cl")])


def _panels(shape: CpuShape, rounds: bool) -> Iterator[str]:
    listed = []
    for vectors, gradient, paired in product(range(1, shape.panel + 1), (0, 1), (0, 1) if rounds else (0,)):
        name, tall = f"panel_{vectors}_{gradient}_{paired}", shape.tile_rows(vectors)
        kind = {"VECTORS": vectors, "GRADIENT": gradient, "PAIRED": paired}
        for suffix, rows in ("tall", tall), ("four", 4), ("one", 1):
            yield instance(kernel_text("cpu_tile.cl"), {"NAME": f"{name}_{suffix}", "ROWS": rows, **kind})
        yield instance(kernel_text("cpu_panel.cl"), {"NAME": name, "TALL": tall, **kind})
        listed.append(f"X({name}, {vectors}, {gradient}, {paired})")
    yield f"#define PANELS(X) {' '.join(listed)}"


def _bands(shape: CpuShape) -> Iterator[str]:
    """Each width costs compile time, so odd ones round up. Seven is the most whose loads hide in an FMA's latency."""
    widths = [*range(4, shape.sparse_panels * shape.panel + 1, 2), *([7] if shape.panel == 4 else [])]
    listed = []
    for joint, vectors in product(range(1, shape.panel // 2 + 1), widths):
        name = f"band_{joint}_{vectors}"
        yield instance(kernel_text("cpu_band.cl"), {"NAME": name, "JOINT": joint, "VECTORS": vectors})
        listed.append(f"X({name}, {joint}, {vectors})")
    yield f"#define BANDS(X) {' '.join(listed)}"
