"""A folded block's four operations. reference.py has the same formulas in torch, and is the place to read them.

Two are matrix products over a feature map's pixels. The other two do the batch norm's arithmetic, on matrices of the
weights' size. Every matrix is contiguous and has a multiple of 64 columns. No sum uses atomics, so results repeat.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import nn

from fastimagenet.training.kernels.batch_norm import update_running_statistics
from fastimagenet.training.kernels.launching import launch, multiprocessors

ROWS = tl.constexpr(128)  # of a product's tile
REGISTERS = 128  # of a thread, so that two programs share a multiprocessor and one loads while the other stores
# Each operand is read in slices of this many bytes along the summed axis.
SLICE_BYTES = 128
# With fewer rows each, the programs' partial sums would be more to write than their operands are to read.
LEAST_ROWS_TO_SUM = 512
# In the batch norm's arithmetic: a program's output channels, and the side of a tile.
OUTPUTS = tl.constexpr(16)
TILE = tl.constexpr(64)


def product(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    scales: torch.Tensor | None = None,
    shifts: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    relu: bool = False,
    gate: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `sum(scale * (left @ right.T)) + shifts.sum(0) + residual`, for one pair of matrices or two.

    With `relu`, the second result has a bit for each value, set where the ReLU is open. Those bits as `gate` zero the
    result where it was closed.
    """
    (left, right), (second_left, second_right) = (*pairs, (None, None))[:2]
    assert left is not None and right is not None
    rows, depth = left.shape
    columns = len(right)
    out = left.new_empty(rows, columns)
    bits = left.new_empty(out.numel() // 8, dtype=torch.uint8) if relu else None
    width = _tile_side(columns)
    launch(
        _product,
        (triton.cdiv(rows, ROWS.value) * (columns // width),),
        *(left, right, second_left, second_right, scales, shifts, residual, gate, out, bits),
        *(rows, columns, depth, 0 if second_left is None else second_left.shape[1]),
        0 if shifts is None else len(shifts),
        COLUMNS=width,
        SLICE=SLICE_BYTES // left.itemsize,
        num_warps=width // 16,
        maxnreg=REGISTERS,
    )
    return out, bits


def sums_over_rows(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left.T @ right` and then `left.sum(0)`, in one flat fp32 tensor."""
    rows, height = left.shape
    width = right.shape[1]
    tile_height = _tile_side(height)
    tile_width = _tile_side(width)
    tiles = (height // tile_height) * (width // tile_width)
    parts = max(min(rows // LEAST_ROWS_TO_SUM, multiprocessors(left) // tiles), 1)
    sums = left.new_empty(parts, height * (width + 1), dtype=torch.float32)
    launch(
        _sum_over_rows,
        (tiles, parts),
        *(left, right, sums, rows, height, width),
        HEIGHT=tile_height,
        WIDTH=tile_width,
        SLICE=SLICE_BYTES // left.itemsize,
        num_warps=tile_height // 16,
    )
    return sums.sum(0)


def fold_norm(
    moments: torch.Tensor,
    rows: int,
    weight: torch.Tensor,
    norm: nn.BatchNorm2d,
    scale: torch.Tensor,
    shift: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    wide, narrow = weight.shape
    spread = moments.new_empty(wide, narrow)
    inverse = moments.new_empty(wide)
    launch(
        _fold_norm,
        (wide // OUTPUTS.value,),
        *(moments, weight, norm.weight, norm.bias, norm.running_mean, norm.running_var, spread, inverse, scale, shift),
        *(rows, narrow, norm.momentum, norm.eps),
    )
    return spread, inverse


def unfold_gradients(
    crossed: torch.Tensor,
    moments: torch.Tensor,
    rows: int,
    weight: torch.Tensor,
    spread: torch.Tensor,
    inverse: torch.Tensor,
    scale: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    wide, narrow = weight.shape
    for_weight = torch.empty_like(weight)
    for_gamma = torch.empty_like(scale)
    for_beta = torch.empty_like(scale)
    pulls = scale.new_empty(3, wide)
    launch(
        _parameter_gradients,
        (wide // OUTPUTS.value,),
        *(crossed, moments, weight, spread, inverse, scale, for_weight, for_gamma, for_beta, pulls, rows, wide, narrow),
    )
    tiles = narrow // TILE.value
    direct = weight.new_empty(narrow, wide)
    mixing = weight.new_empty(narrow, narrow)
    scales = scale.new_empty(2, narrow)
    shifts = scale.new_empty(tiles, narrow)
    launch(
        _input_matrices,
        (tiles, tiles),
        *(moments, weight, scale, for_beta, pulls, direct, mixing, scales, shifts, rows, wide, narrow),
    )
    return for_weight, for_gamma, for_beta, direct, mixing, scales, shifts


def _tile_side(length: int) -> int:
    return 64 if length % 128 else 128


@triton.jit
def _exact_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Left to itself, Triton cuts fp32 operands to 10 bits, which would bias a variance."""
    return tl.dot(left, right, total, input_precision="tf32x3" if left.dtype == tl.float32 else None)


@triton.jit
def _add_product(
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    SLICE: tl.constexpr,
) -> tl.tensor:
    lefts = left + row[:, None] * depth + tl.arange(0, SLICE)[None, :]
    rights = right + column[None, :] * depth + tl.arange(0, SLICE)[:, None]
    for start in range(0, depth, SLICE):
        total = _exact_dot(tl.load(lefts + start), tl.load(rights + start), total)
    return total


@triton.jit(do_not_specialize=["rows", "shift_rows"])
def _product(
    left: tl.tensor,
    right: tl.tensor,
    second_left: tl.tensor,
    second_right: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    bits: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    second_depth: int,
    shift_rows: int,
    COLUMNS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows, and so find them in the cache.
    down = tl.program_id(0) // (columns // COLUMNS)
    across = tl.program_id(0) % (columns // COLUMNS)
    row = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = across * COLUMNS + tl.arange(0, COLUMNS)
    readable = tl.minimum(row, rows - 1)
    inside = (row < rows)[:, None]
    total = _add_product(tl.zeros((ROWS, COLUMNS), tl.float32), left, right, readable, column, depth, SLICE)
    if scales is not None:
        scale = tl.load(scales + column)
        if second_left is not None:
            # One accumulator serves both products, in units of the second's scale. A second one would halve the
            # number of programs that fit on the GPU at once.
            unit = tl.load(scales + columns + column)
            unit = tl.where(tl.abs(unit) < 1e-20, 1e-20, unit)
            total *= (scale / unit)[None, :]
            total = _add_product(total, second_left, second_right, readable, column, second_depth, SLICE)
            scale = unit
        total *= scale[None, :]
        for number in range(shift_rows):
            total += tl.load(shifts + number * columns + column)[None, :]
    offsets = row[:, None] * columns + column[None, :]
    bit_offsets = (across.to(tl.int64) * rows + row[:, None]) * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    if residual is not None:
        total += tl.load(residual + offsets, inside).to(tl.float32)
    if gate is not None:
        packed = tl.load(gate + bit_offsets, inside, 0).to(tl.int32)
        is_open = tl.reshape(packed[:, :, None] >> tl.arange(0, 8)[None, None, :] & 1, (ROWS, COLUMNS))
        total = tl.where(is_open != 0, total, 0.0)
    if bits is not None:
        total = tl.where(total < 0, 0.0, total)  # a NaN has to get through, for the overflow check
        is_open = tl.reshape((total > 0).to(tl.int32), (ROWS, COLUMNS // 8, 8))
        tl.store(bits + bit_offsets, tl.sum(is_open << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), inside)
    tl.store(out + offsets, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _sum_over_rows(
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
    rows: int,
    height: int,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    down = tl.program_id(0) // (width // WIDTH)
    across = tl.program_id(0) % (width // WIDTH)
    part = tl.program_id(1)
    first = down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    second = across * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    column_sums = tl.zeros((HEIGHT, 16), tl.float32)
    # A product with ones keeps the plain sum on the tensor cores too.
    ones = tl.full((SLICE, 16), 1.0, tl.float32).to(left.dtype.element_ty)
    for start in range(part * SLICE, rows, tl.num_programs(1) * SLICE):
        row = (start + tl.arange(0, SLICE)).to(tl.int64)
        lefts = tl.load(left + row[None, :] * height + first, row[None, :] < rows, 0.0)
        rights = tl.load(right + row[:, None] * width + second, row[:, None] < rows, 0.0)
        total = _exact_dot(lefts, rights, total)
        column_sums = _exact_dot(lefts, ones, column_sums)
    sums += part.to(tl.int64) * height * (width + 1)
    tl.store(sums + first * width + second, total)
    tl.store(sums + height * width + first, tl.sum(column_sums, 1, keep_dims=True) / 16, across == 0)


@triton.jit
def _mean(moments: tl.tensor, channel: tl.tensor, rows: tl.tensor, narrow: tl.tensor) -> tl.tensor:
    return tl.load(moments + narrow * narrow + channel) / rows


@triton.jit(do_not_specialize=["rows"])
def _fold_norm(
    moments: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    spread: tl.tensor,
    inverse: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    rows: int,
    narrow: int,
    momentum: float,
    eps: float,
) -> None:
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    mean = tl.zeros((OUTPUTS,), tl.float32)
    variance = tl.zeros((OUTPUTS,), tl.float32)
    for left in range(0, narrow, TILE):
        column = left + tl.arange(0, TILE)[None, :]
        column_mean = _mean(moments, column, rows, narrow)
        total = tl.zeros((OUTPUTS, TILE), tl.float32)
        for top in range(0, narrow, TILE):
            row = top + tl.arange(0, TILE)
            covariance = tl.load(moments + row[:, None] * narrow + column) / rows
            covariance -= _mean(moments, row, rows, narrow)[:, None] * column_mean
            weights = tl.load(weight + output[:, None] * narrow + row[None, :]).to(tl.float32)
            total = _exact_dot(weights, covariance, total)
        place = output[:, None] * narrow + column
        tl.store(spread + place, total)
        own = tl.load(weight + place).to(tl.float32)
        mean += tl.sum(own * column_mean, 1)
        variance += tl.sum(own * total, 1)
    variance = tl.abs(variance)  # rounding can take it below 0
    own_inverse = tl.rsqrt(variance + eps)
    own_scale = tl.load(gamma + output) * own_inverse
    tl.store(inverse + output, own_inverse)
    tl.store(scale + output, own_scale)
    tl.store(shift + output, tl.load(beta + output) - own_scale * mean)
    update_running_statistics(running_mean + output, running_var + output, mean, variance, rows, momentum)


@triton.jit(do_not_specialize=["rows"])
def _parameter_gradients(
    crossed: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    spread: tl.tensor,
    inverse: tl.tensor,
    scale: tl.tensor,
    for_weight: tl.tensor,
    for_gamma: tl.tensor,
    for_beta: tl.tensor,
    pulls: tl.tensor,
    rows: int,
    wide: int,
    narrow: int,
) -> None:
    """Also fills `pulls` with each output's pull, and the most that it adds to a value of each of the two matrices."""
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    slope_sum = tl.load(crossed + wide * narrow + output)
    along = tl.zeros((OUTPUTS, 1), tl.float32)
    largest = tl.zeros((OUTPUTS, 1), tl.float32)
    for left in range(0, narrow, TILE):
        column = left + tl.arange(0, TILE)[None, :]
        centred = tl.load(crossed + output * narrow + column) - slope_sum * _mean(moments, column, rows, narrow)
        own = tl.load(weight + output * narrow + column).to(tl.float32)
        along += tl.sum(centred * own, 1, keep_dims=True)
        largest = tl.maximum(largest, tl.max(tl.abs(own), 1, keep_dims=True))
    own_scale = tl.load(scale + output)
    own_inverse = tl.load(inverse + output)
    pull = own_scale * own_inverse * own_inverse * along
    for left in range(0, narrow, TILE):
        column = left + tl.arange(0, TILE)[None, :]
        place = output * narrow + column
        centred = tl.load(crossed + place) - slope_sum * _mean(moments, column, rows, narrow)
        tl.store(for_weight + place, own_scale * centred - pull * tl.load(spread + place))
    tl.store(for_gamma + output, along * own_inverse)
    tl.store(for_beta + output, slope_sum)
    tl.store(pulls + output, pull)
    tl.store(pulls + wide + output, tl.abs(own_scale) * largest)
    tl.store(pulls + 2 * wide + output, tl.abs(pull) * largest * largest)


@triton.jit
def _unit(bounds: tl.tensor, wide: tl.tensor) -> tl.tensor:
    largest = tl.full((TILE,), 1e-20, tl.float32)
    for start in range(0, wide, TILE):
        largest = tl.maximum(largest, tl.load(bounds + start + tl.arange(0, TILE)))
    return tl.max(largest, 0)


@triton.jit(do_not_specialize=["rows"])
def _input_matrices(
    moments: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    for_beta: tl.tensor,
    pulls: tl.tensor,
    direct: tl.tensor,
    mixing: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    rows: int,
    wide: int,
    narrow: int,
) -> None:
    """A program makes a tile of `mixing`, its share of `direct`, and the row of `shifts` that goes with them."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    direct_unit = _unit(pulls + wide, wide)
    mixing_unit = _unit(pulls + 2 * wide, wide)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, wide, TILE):
        output = start + tl.arange(0, TILE)
        pulled = tl.load(weight + output[None, :] * narrow + row[:, None]).to(tl.float32)
        pulled *= tl.load(pulls + output)[None, :] / mixing_unit
        total = _exact_dot(pulled, tl.load(weight + output[:, None] * narrow + column[None, :]).to(tl.float32), total)
    rounded = total.to(mixing.dtype.element_ty)
    tl.store(mixing + row[:, None] * narrow + column[None, :], rounded)
    shift = tl.sum(rounded.to(tl.float32) * _mean(moments, column, rows, narrow)[None, :], 1) * mixing_unit
    for start in range(tl.program_id(1) * TILE, wide, narrow):
        outputs = start + tl.arange(0, TILE)[None, :]
        scaled = tl.load(weight + outputs * narrow + row[:, None]).to(tl.float32)
        scaled = (scaled * (tl.load(scale + outputs) / direct_unit)).to(direct.dtype.element_ty)
        tl.store(direct + row[:, None] * wide + outputs, scaled)
        shift -= tl.sum(scaled.to(tl.float32) * tl.load(for_beta + outputs), 1) * direct_unit
    tl.store(shifts + tl.program_id(1) * narrow + row, shift / rows)
    if tl.program_id(1) == 0:
        tl.store(scales + row, direct_unit)
        tl.store(scales + narrow + row, -mixing_unit / rows)
