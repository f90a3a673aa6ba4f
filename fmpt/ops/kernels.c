/* The fused CPU kernels. Each loop is branch-free, so that the compiler vectorises it for any processor. */
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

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

INLINE void add_span(float *total, const void *values, int dtype, int first, int64_t start, int64_t stop) {
    if (first) {
        #pragma omp simd
        for (int64_t i = start; i < stop; i++) total[i] = load(values, dtype, i);
    } else {
        #pragma omp simd
        for (int64_t i = start; i < stop; i++) total[i] += load(values, dtype, i);
    }
}

/* All sources are added while a tile of the total is in the first-level cache. */
void add(float *total, const void *const *sources, int count, int64_t n, int dtype, int first, int threads) {
    #pragma omp parallel for schedule(static) num_threads(threads) if (n >= WORTH_THREADS)
    for (int64_t start = 0; start < n; start += TILE) {
        int64_t stop = start + TILE < n ? start + TILE : n;
        for (int k = 0; k < count; k++) {
            if (dtype == FP32) add_span(total, sources[k], FP32, first && !k, start, stop);
            else if (dtype == FP16) add_span(total, sources[k], FP16, first && !k, start, stop);
            else add_span(total, sources[k], BF16, first && !k, start, stop);
        }
    }
}

/* The parts and lanes are fixed, so the bits depend neither on the threads nor on the vector width. */
double squares(const float *values, int64_t n, int threads) {
    enum { PARTS = 128, LANES = 32 };
    double sums[PARTS], sum = 0;
    int64_t rows = n / LANES;
    int parts = n >= WORTH_THREADS ? PARTS : 1;
    #pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int part = 0; part < parts; part++) {
        double lanes[LANES] = {0};
        for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            #pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                double x = values[row * LANES + lane];
                lanes[lane] += x * x;
            }
        }
        sums[part] = 0;
        for (int lane = 0; lane < LANES; lane++) sums[part] += lanes[lane];
    }
    for (int part = 0; part < parts; part++) sum += sums[part];
    for (int64_t i = rows * LANES; i < n; i++) sum += (double)values[i] * values[i];
    return sum;
}

typedef struct {
    const int64_t *tiles;
    const float *grad, *old[3];
    float *new[3];
    uint16_t *params;
    const float *factor, *lr;
    const uint8_t *live;
    const int64_t *count;
    const float *lr_scale, *decay;
    int64_t n_tiles, dtype, moments, nesterov, decoupled;
    double beta1, beta2, eps;
} Job;

/* Reads the tile at `start` and writes it to the beginning of each `out`. */
INLINE void update_tile(const Job *job, int moments, int64_t start, int64_t n, int64_t weight, float *const *out) {
    const float *grad = job->grad + start, *master = job->old[0] + start;
    const float *mean = moments > 0 ? job->old[1] + start : 0, *square = moments > 1 ? job->old[2] + start : 0;
    float *new_master = out[0], *new_mean = out[1], *new_square = out[2];
    double lr = (double)*job->lr * job->lr_scale[weight], decay = job->decay[weight], count = job->count[weight];
    float factor = *job->factor, keep = job->decoupled ? 1 - lr * decay : 1, pull = job->decoupled ? 0 : decay;
    float beta1 = job->beta1, beta2 = job->beta2, rest1 = 1 - job->beta1, rest2 = 1 - job->beta2, eps = job->eps;
    float rate = moments == 2 ? lr / (1 - pow(job->beta1, count)) : lr;
    float unbias = moments == 2 ? 1 / sqrt(1 - pow(job->beta2, count)) : 1;
    float of_grad = job->nesterov, of_velocity = job->nesterov ? beta1 : 1;
    #pragma omp simd
    for (int64_t i = 0; i < n; i++) {
        float w = master[i], g = grad[i] * factor + pull * w;
        if (moments == 1) {
            float velocity = beta1 * mean[i] + g;
            new_mean[i] = velocity;
            g = of_grad * g + of_velocity * velocity;
        } else if (moments == 2) {
            float m = mean[i] + rest1 * (g - mean[i]), v = beta2 * square[i] + rest2 * g * g;
            new_mean[i] = m;
            new_square[i] = v;
            g = m / (sqrtf(v) * unbias + eps);
        }
        new_master[i] = w * keep - rate * g;
    }
}

/* An ordinary store first reads the memory that it overwrites. For a new state that would add half to the traffic. */
INLINE void store_past_cache(void *to, const void *from, int64_t bytes) {
#ifdef __SSE2__
    if ((uintptr_t)to % 16 == 0) {
        for (int64_t i = 0; i < bytes / 16; i++)
            _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
        _mm_sfence();
        return;
    }
#endif
    memcpy(to, from, bytes);
}

void update(const Job *job, int threads) {
    int large = job->n_tiles * TILE >= WORTH_THREADS;
    #pragma omp parallel for schedule(static) num_threads(threads) if (large)
    for (int64_t tile = 0; tile < job->n_tiles; tile++) {
        const int64_t *row = job->tiles + 3 * tile;
        int64_t start = row[0], n = row[1], weight = row[2];
        float scratch[3][TILE + 16] __attribute__((aligned(64))), *out[3] = {0};
        for (int k = 0; k <= job->moments; k++)
            out[k] = large && job->new[k] != job->old[k] ? scratch[k] : job->new[k] + start;

        if (!job->live[weight]) {
            for (int k = 0; k <= job->moments; k++)
                if (job->new[k] != job->old[k]) memcpy(out[k], job->old[k] + start, 4 * n);
        } else if (job->moments == 0) update_tile(job, 0, start, n, weight, out);
        else if (job->moments == 1) update_tile(job, 1, start, n, weight, out);
        else update_tile(job, 2, start, n, weight, out);

        /* The tile is still in the cache, so what follows reads no memory. */
        const float *master = out[0];
        uint16_t *params = job->params;
        if (params && job->dtype == FP32) memcpy((float *)params + start, master, 4 * n);
        else if (params && job->dtype == FP16) {
            #pragma omp simd
            for (int64_t i = 0; i < n; i++) params[start + i] = to_fp16(master[i]);
        } else if (params) {
            #pragma omp simd
            for (int64_t i = 0; i < n; i++) params[start + i] = to_bf16(master[i]);
        }
        for (int k = 0; k <= job->moments; k++)
            if (out[k] == scratch[k]) store_past_cache(job->new[k] + start, out[k], 4 * n);
    }
}
