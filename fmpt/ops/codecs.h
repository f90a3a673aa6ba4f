/* Reads and writes one block of a slot, as codecs.py does. It explains the formats. */
#define BLOCK 64
#define EACH_LANE _Pragma("omp simd") for (int i = 0; i < BLOCK; i++)
enum { PLAIN, SHORT_CORRECTION, EXACT_CORRECTION, MEAN, SQUARES };

typedef struct { void *codes, *blocks; } Slot;

INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }
INLINE int32_t dither(uint32_t turn, int codec, int lane) { return ((turn + lane * 49471 + codec * 21845) & 0xffff) >> 8; }

INLINE int32_t top_of(int codec) { return bits_of(codec == MEAN ? 127 : 255); }
INLINE int roots_of(int codec) { return codec == MEAN ? 1 : 2; }
INLINE int32_t finite_size(float x) { return least(bits_of(x) & 0x7fffffff, 0x7f7fffff); }

INLINE void decode_moment(float *restrict out, Slot slot, int codec, int64_t at) {
    int32_t largest = ((const int32_t *)slot.blocks)[at / BLOCK];
    EACH_LANE {
        uint32_t code = bits_of(codec == MEAN ? ((const int8_t *)slot.codes)[at + i] : ((const uint8_t *)slot.codes)[at + i]);
        int32_t size = most((((code & 0x7fffffff) - top_of(codec)) << roots_of(codec)) + largest, 0);
        out[i] = float_of(code ? size | (code & 0x80000000) : 0);
    }
}

INLINE void find_largest(Slot slot, const float *values, int64_t at) {
    int32_t largest = 0;
    for (int i = 0; i < BLOCK; i++) largest = most(largest, bits_of(values[i]) & 0x7fffffff);
    ((int32_t *)slot.blocks)[at / BLOCK] = least(largest, 0x7f7fffff);
}

/* After `find_largest`. */
INLINE void encode_moment(Slot slot, const float *restrict values, int codec, int64_t at, const float *restrict thresholds) {
    int32_t largest = ((int32_t *)slot.blocks)[at / BLOCK], codes[BLOCK];
    EACH_LANE {
        int32_t size = finite_size(values[i]);
        float root = float_of(((size - largest) >> roots_of(codec)) + top_of(codec)) + thresholds[i];
        int32_t code = codec == SQUARES ? most(root, 1) : (int32_t)copysignf(root, values[i]);
        codes[i] = size ? code : 0;
    }
    EACH_LANE ((uint8_t *)slot.codes)[at + i] = codes[i];
}

INLINE int32_t place_of(float x, int dtype) {
    int32_t size = bits_of(x) & 0x7fffffff;
    if (dtype == BF16) return size > 0x7f800000 ? 0x7fc00000 : size;
    int32_t subnormal = float_of(least(size, 113 << 23)) * 0x1p40f;
    int32_t normal = (most(least(size, 143 << 23), 112 << 23) - (112 << 23)) << 3;
    return size > 0x7f800000 ? 0x7e000000 : size < 113 << 23 ? subnormal : normal;
}

INLINE uint32_t size_at(int32_t place, int dtype) {
    if (dtype == BF16) return place;
    uint32_t normal = ((place + 4) >> 3) + (place >= 0x7c000000 ? 224 << 23 : 112 << 23);
    return place < 0x04000000 ? bits_of(place * 0x1p-40f) : normal;
}

INLINE int32_t bit_of(uint64_t word, int lane) { return ((uint32_t)(lane < 32 ? word : word >> 32) >> (lane & 31)) & 1; }

INLINE void decode_master(float *restrict out, Slot slot, const uint16_t *base, int64_t at, int codec, int dtype) {
    uint64_t ties = codec == EXACT_CORRECTION ? ((const uint64_t *)slot.blocks)[at / BLOCK] : 0;
    EACH_LANE {
        int32_t bits = base[at + i], offset = codec == SHORT_CORRECTION ? ((const int8_t *)slot.codes)[at + i] * 257
                                                                        : ((const int16_t *)slot.codes)[at + i] + (bit_of(ties, i) << 16);
        out[i] = float_of(size_at(((bits & 0x7fff) << 16) + offset, dtype) | (uint32_t)(bits & 0x8000) << 16);
    }
}

INLINE void encode_master(Slot slot, uint16_t *restrict base, const float *restrict values, const int32_t *restrict nudges,
                          int64_t at, int codec, int dtype) {
    int32_t offsets[BLOCK], highest = 0;
    EACH_LANE {
        int32_t place = place_of(values[i], dtype);
        if (codec == SHORT_CORRECTION) place = most(place + nudges[i], 0);
        int32_t nearest = (place + 0x7fff + (place >> 16 & 1)) >> 16;
        offsets[i] = place - (nearest << 16);
        base[at + i] = nearest | (bits_of(values[i]) >> 16 & 0x8000);
    }
    if (codec == SHORT_CORRECTION) {
        EACH_LANE ((int8_t *)slot.codes)[at + i] = least((offsets[i] * 255 + 0x8000) >> 16, 127);
        return;
    }
    EACH_LANE ((uint16_t *)slot.codes)[at + i] = offsets[i];
    for (int i = 0; i < BLOCK; i++) highest = most(highest, offsets[i]);
    uint64_t ties = 0;
    for (int i = 0; highest == 0x8000 && i < BLOCK; i++) ties |= (uint64_t)(offsets[i] == 0x8000) << i;
    ((uint64_t *)slot.blocks)[at / BLOCK] = ties;
}
