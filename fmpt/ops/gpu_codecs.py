"""Reads and writes a tile of a slot in Triton, as codecs.py does. A tile has a row for each block."""

import triton
import triton.language as tl

PLAIN, SHORT_CORRECTION, EXACT_CORRECTION, MEAN, SQUARES = map(tl.constexpr, range(5))


@triton.jit
def widened(x):
    """Cast to fp32."""
    if x.dtype == tl.bfloat16:  # by hand, since the interpreter's cast gets subnormals wrong
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """Round fp32 values to `dtype`."""
    if dtype == tl.bfloat16:
        # To nearest even, by hand: the interpreter's cast truncates, and sm_70 has no such instruction.
        bits = x.to(tl.uint32, bitcast=True)
        high = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def _lanes():
    return tl.arange(0, 64)[None, :]


@triton.jit
def _dither(count, CODEC: tl.constexpr):
    turn = ((count * 40503) & 0xFFFF).to(tl.int32)
    return ((turn + _lanes() * 49471 + CODEC * 21845) & 0xFFFF) >> 8


@triton.jit
def load_moment(codes, blocks, block, inside, CODEC: tl.constexpr):
    """Decode a tile of a moment.

    `block` is a column of the blocks' numbers, and `inside` says which of them exist.
    """
    values = tl.load(codes + block * 64 + _lanes(), inside, other=0).to(tl.float32)
    if CODEC != PLAIN:
        largest = tl.load(blocks + block, inside, other=0).to(tl.int32, bitcast=True)
        bits = tl.maximum(tl.abs(values), 1.0).to(tl.int32, bitcast=True)
        below = (bits - 0x437F0000) << 2 if CODEC == SQUARES else (bits - 0x42FE0000) << 1
        size = tl.maximum(below + largest, 0).to(tl.float32, bitcast=True)
        values = tl.where(values < 0, -size, tl.where(values > 0, size, 0.0))
    return values


@triton.jit
def store_moment(codes, blocks, block, inside, values, count, CODEC: tl.constexpr):
    """Encode and write a tile of a moment."""
    if CODEC != PLAIN:
        size = tl.minimum(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F7FFFFF)
        largest = tl.max(size, 1, keep_dims=True)
        root = ((size - largest) >> 2) + 0x437F0000 if CODEC == SQUARES else ((size - largest) >> 1) + 0x42FE0000
        code = (root.to(tl.float32, bitcast=True) + (_dither(count, CODEC).to(tl.float32) + 0.5) / 256).to(tl.int32)
        code = tl.maximum(code, 1) if CODEC == SQUARES else tl.where(values < 0, -code, code)
        values = tl.where(size > 0, code, 0)
        tl.store(blocks + block, largest.to(tl.float32, bitcast=True), inside)
    tl.store(codes + block * 64 + _lanes(), values.to(codes.dtype.element_ty), inside)


@triton.jit
def load_master(codes, blocks, base, block, inside, CODEC: tl.constexpr):
    """Decode a tile of masters. `base` has the compute weights that a correction is to."""
    at = block * 64 + _lanes()
    values = tl.load(codes + at, inside, other=0)
    if CODEC != PLAIN:
        bits = tl.load(base + at, inside).to(tl.uint16, bitcast=True).to(tl.int32)
        if CODEC == EXACT_CORRECTION:
            tie = (tl.load(blocks + block, inside, other=0) >> _lanes().to(tl.int64)) & 1
            size = values.to(tl.int32) + (tie.to(tl.int32) << 16) + ((bits & 0x7FFF) << 16)
        else:
            size = values.to(tl.int32) * 257 + ((bits & 0x7FFF) << 16)
        if base.dtype.element_ty == tl.float16:
            subnormal = (size.to(tl.float32) * 2.0**-40).to(tl.int32, bitcast=True)
            normal = ((size + 4) >> 3) + tl.where(size >= 0x7C000000, 224 << 23, 112 << 23)
            size = tl.where(size < 0x04000000, subnormal, normal)
        values = (size | (bits >> 15 << 31)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store_master(codes, blocks, params, block, inside, values, count, CODEC: tl.constexpr, CAST: tl.constexpr):
    """Encode and write a tile of masters, and their compute weights."""
    at = block * 64 + _lanes()
    if CODEC == PLAIN:
        tl.store(codes + at, values, inside)
        if CAST:
            tl.store(params + at, rounded(values, params.dtype.element_ty), inside)
    else:
        bits = values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        if params.dtype.element_ty == tl.float16:
            subnormal = (tl.minimum(size, 113 << 23).to(tl.float32, bitcast=True) * 2.0**40).to(tl.int32)
            normal = (tl.maximum(tl.minimum(size, 143 << 23), 112 << 23) - (112 << 23)) << 3
            place = tl.where(size > 0x7F800000, 0x7E000000, tl.where(size < (113 << 23), subnormal, normal))
        else:
            place = tl.where(size > 0x7F800000, 0x7FC00000, size)
        if CODEC == SHORT_CORRECTION:
            place = tl.maximum(place + (((_dither(count, CODEC) - 128) * 31) >> 5), 0)
        nearest = (place + 0x7FFF + ((place >> 16) & 1)) >> 16
        offset = place - (nearest << 16)
        if CODEC == EXACT_CORRECTION:
            ties = (offset == 0x8000).to(tl.int64) << _lanes().to(tl.int64)
            tl.store(blocks + block, tl.sum(ties, 1, keep_dims=True), inside)
        else:
            offset = tl.minimum((offset * 255 + 0x8000) >> 16, 127)
        tl.store(codes + at, offset.to(codes.dtype.element_ty), inside)
        weight = (nearest | ((bits >> 16) & 0x8000)).to(tl.uint16)
        tl.store(params + at, weight.to(params.dtype.element_ty, bitcast=True), inside)


@triton.jit
def keep(codes, blocks, new_codes, new_blocks, block, inside, CODEC: tl.constexpr):
    """Copy a tile's codes unchanged, for a weight that is not updated."""
    at = block * 64 + _lanes()
    tl.store(new_codes + at, tl.load(codes + at, inside), inside)
    if CODEC > SHORT_CORRECTION:
        tl.store(new_blocks + block, tl.load(blocks + block, inside), inside)
