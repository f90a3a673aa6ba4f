/* The fused CPU kernels. Each loop is branch-free, so that the compiler vectorises it for any processor. */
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

INLINE void update_tile(const Job *job, int moments, int64_t start, int64_t stop, int64_t weight) {
    const float *grad = job->grad, *master = job->old[0], *mean = job->old[1], *square = job->old[2];
    float *new_master = job->new[0], *new_mean = job->new[1], *new_square = job->new[2];
    double lr = (double)*job->lr * job->lr_scale[weight], decay = job->decay[weight], count = job->count[weight];
    float factor = *job->factor, keep = job->decoupled ? 1 - lr * decay : 1, pull = job->decoupled ? 0 : decay;
    float beta1 = job->beta1, beta2 = job->beta2, rest1 = 1 - job->beta1, rest2 = 1 - job->beta2, eps = job->eps;
    float rate = moments == 2 ? lr / (1 - pow(job->beta1, count)) : lr;
    float unbias = moments == 2 ? 1 / sqrt(1 - pow(job->beta2, count)) : 1;
    float of_grad = job->nesterov, of_velocity = job->nesterov ? beta1 : 1;
    #pragma omp simd
    for (int64_t i = start; i < stop; i++) {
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

void update(const Job *job, int threads) {
    #pragma omp parallel for schedule(static) num_threads(threads) if (job->n_tiles * TILE >= WORTH_THREADS)
    for (int64_t tile = 0; tile < job->n_tiles; tile++) {
        const int64_t *row = job->tiles + 3 * tile;
        int64_t start = row[0], stop = start + row[1], weight = row[2];
        if (!job->live[weight]) {
            for (int k = 0; k <= job->moments; k++)
                if (job->new[k] != job->old[k]) memcpy(job->new[k] + start, job->old[k] + start, 4 * row[1]);
        } else if (job->moments == 0) update_tile(job, 0, start, stop, weight);
        else if (job->moments == 1) update_tile(job, 1, start, stop, weight);
        else update_tile(job, 2, start, stop, weight);

        /* The tile is still in the first-level cache, so this loop reads no memory. */
        const float *master = job->new[0];
        uint16_t *params = job->params;
        if (params && job->dtype == FP32) memcpy((float *)params + start, master + start, 4 * row[1]);
        else if (params && job->dtype == FP16) {
            #pragma omp simd
            for (int64_t i = start; i < stop; i++) params[i] = to_fp16(master[i]);
        } else if (params) {
            #pragma omp simd
            for (int64_t i = start; i < stop; i++) params[i] = to_bf16(master[i]);
        }
    }
}
