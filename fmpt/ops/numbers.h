/* What the C kernels share: reading and rounding 16-bit numbers. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define TILE 4096
#define WORTH_THREADS 65536
#define INLINE static inline __attribute__((always_inline))
enum { FP32, FP16, BF16 };

INLINE uint32_t bits_of(float x) { uint32_t u; memcpy(&u, &x, 4); return u; }
INLINE float float_of(uint32_t u) { float x; memcpy(&x, &u, 4); return x; }

INLINE float from_fp16(uint16_t h) {
    uint32_t size = h & 0x7fff;
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    return float_of((size < 0x400 ? subnormal : normal) | (uint32_t)(h & 0x8000) << 16);
}

INLINE uint16_t to_fp16(float x) {
    uint32_t size = bits_of(x) & 0x7fffffff;
    /* Floats next to 0.5 are 2^-24 apart, as fp16 subnormals are, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t h = size < 113u << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return (size > 0x7f800000 ? 0x7e00 : h) | (bits_of(x) >> 16 & 0x8000);
}

INLINE uint16_t to_bf16(float x) {
    uint32_t u = bits_of(x);
    return x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
}

INLINE float load(const void *from, int dtype, int64_t i) {
    if (dtype == FP32) return ((const float *)from)[i];
    uint16_t h = ((const uint16_t *)from)[i];
    return dtype == FP16 ? from_fp16(h) : float_of((uint32_t)h << 16);
}
