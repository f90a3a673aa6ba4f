/* The fused CPU kernels. Each loop is branch-free, so that the compiler vectorises it for any processor. */
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define TILE 4096
#define LINE 64 /* tiles are multiples of this */
#define WORTH_THREADS 65536
#define BEYOND_CACHE 262144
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

INLINE void add_any(float *total, const void *values, int dtype, int first, int64_t start, int64_t stop) {
    if (dtype == FP32) add_span(total, values, FP32, first, start, stop);
    else if (dtype == FP16) add_span(total, values, FP16, first, start, stop);
    else add_span(total, values, BF16, first, start, stop);
}

/* All sources are added while a tile of the total is in the first-level cache. */
void add(float *total, const void *const *sources, int count, int64_t n, int dtype, int first, int threads) {
    #pragma omp parallel for schedule(static) num_threads(threads) if (n >= WORTH_THREADS)
    for (int64_t start = 0; start < n; start += TILE) {
        int64_t stop = start + TILE < n ? start + TILE : n;
        for (int k = 0; k < count; k++) add_any(total, sources[k], dtype, first && !k, start, stop);
    }
}

INLINE int64_t clamped(int64_t x, int64_t low, int64_t high) { return x < low ? low : x > high ? high : x; }

/* `rows` has a start, a length and an address for each source. A 16-bit total is only ever given its first values.
   Each thread writes the part of the total that it will read again in `squares` and `update`. */
void pack(char *total, int64_t n, const int64_t *rows, int count, int dtype, int wide, int first, int threads) {
    int64_t width = wide ? 4 : 2, parts = n >= WORTH_THREADS ? threads : 1;
    #pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int part = 0; part < parts; part++) {
        int64_t done = n * part / parts, end = n * (part + 1) / parts;
        for (const int64_t *row = rows; row < rows + 3 * count; row += 3) {
            int64_t start = clamped(row[0], done, end), stop = clamped(row[0] + row[1], start, end);
            if (first) memset(total + done * width, 0, (start - done) * width);
            done = stop;
            if (start == stop) continue;
            const char *source = (const char *)(intptr_t)row[2] + (start - row[0]) * (dtype == FP32 ? 4 : 2);
            if (wide) add_any((float *)total + start, source, dtype, first, 0, stop - start);
            else memcpy(total + start * width, source, (stop - start) * width);
        }
        if (first) memset(total + done * width, 0, (end - done) * width);
    }
}

enum { PARTS = 128, LANES = 32 };

INLINE void square_rows(double *restrict lanes, const void *values, int dtype, int64_t start, int64_t stop) {
    for (int64_t row = start; row < stop; row++) {
        #pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            double x = load(values, dtype, row * LANES + lane);
            lanes[lane] += x * x;
        }
    }
}

/* The parts and lanes are fixed, so the bits depend neither on the threads nor on the vector width. */
double squares(const void *values, int64_t n, int dtype, int threads) {
    double sums[PARTS], sum = 0;
    int64_t rows = n / LANES;
    int parts = n >= WORTH_THREADS ? PARTS : 1;
    #pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int part = 0; part < parts; part++) {
        double lanes[LANES] = {0};
        int64_t start = rows * part / parts, stop = rows * (part + 1) / parts;
        if (dtype == FP32) square_rows(lanes, values, FP32, start, stop);
        else if (dtype == FP16) square_rows(lanes, values, FP16, start, stop);
        else square_rows(lanes, values, BF16, start, stop);
        sums[part] = 0;
        for (int lane = 0; lane < LANES; lane++) sums[part] += lanes[lane];
    }
    for (int part = 0; part < parts; part++) sum += sums[part];
    for (int64_t i = rows * LANES; i < n; i++) sum += (double)load(values, dtype, i) * load(values, dtype, i);
    return sum;
}

typedef struct {
    const int64_t *tiles;
    const char *grad;
    const float *old[3];
    float *new[3];
    uint16_t *params;
    const float *factor, *lr;
    const uint8_t *live;
    const int64_t *count;
    const float *lr_scale, *decay;
    int64_t n_tiles, grad_dtype, dtype, moments, nesterov, decoupled;
    double beta1, beta2, eps;
} Job;

/* What is fixed for all values of one weight. */
typedef struct { float factor, keep, pull, beta1, beta2, rest1, rest2, eps, rate, unbias, of_grad, of_velocity; } Terms;

INLINE Terms terms_of(const Job *job, int64_t weight) {
    double lr = (double)*job->lr * job->lr_scale[weight], decay = job->decay[weight], count = job->count[weight];
    int adam = job->moments == 2;
    return (Terms){
        .factor = *job->factor, .keep = job->decoupled ? 1 - lr * decay : 1, .pull = job->decoupled ? 0 : decay,
        .beta1 = job->beta1, .beta2 = job->beta2, .rest1 = 1 - job->beta1, .rest2 = 1 - job->beta2, .eps = job->eps,
        .rate = adam ? lr / (1 - pow(job->beta1, count)) : lr,
        .unbias = adam ? 1 / sqrt(1 - pow(job->beta2, count)) : 1,
        .of_grad = job->nesterov, .of_velocity = job->nesterov ? job->beta1 : 1,
    };
}

/* Updates the LINE values at `at` into `out`: master, then the moments. */
INLINE void update_line(const Job *job, Terms t, int moments, int64_t at, float *const out[3]) {
    float widened[LINE];
    const float *grad = job->grad_dtype == FP32 ? (const float *)job->grad + at : widened;
    if (job->grad_dtype != FP32) add_any(widened, job->grad + 2 * at, job->grad_dtype, 1, 0, LINE);
    #pragma omp simd
    for (int i = 0; i < LINE; i++) {
        float w = job->old[0][at + i], g = grad[i] * t.factor + t.pull * w;
        if (moments == 1) {
            out[1][i] = t.beta1 * job->old[1][at + i] + g;
            g = t.of_grad * g + t.of_velocity * out[1][i];
        } else if (moments == 2) {
            out[1][i] = job->old[1][at + i] + t.rest1 * (g - job->old[1][at + i]);
            out[2][i] = t.beta2 * job->old[2][at + i] + t.rest2 * g * g;
            g = out[1][i] / (sqrtf(out[2][i]) * t.unbias + t.eps);
        }
        out[0][i] = w * t.keep - t.rate * g;
    }
}

/* An ordinary store first reads the memory that it overwrites. For a new state that would add half to the traffic. */
INLINE void store(void *to, const void *from, int bytes, int past_cache) {
#ifdef __SSE2__
    if (past_cache && (uintptr_t)to % 16 == 0) {
        for (int i = 0; i < bytes / 16; i++) _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((__m128i *)from + i));
        return;
    }
#endif
    memcpy(to, from, bytes);
}

INLINE void update_tile(const Job *job, int moments, const int64_t *tile, int large) {
    int live = job->live[tile[2]], streams = large && job->new[0] != job->old[0];
    Terms terms = terms_of(job, tile[2]);
    for (int64_t at = tile[0]; at < tile[0] + tile[1]; at += LINE) {
        float staged[3][LINE], *out[3];
        uint16_t cast[LINE];
        for (int k = 0; k <= moments; k++) out[k] = streams ? staged[k] : job->new[k] + at;
        /* The processor does not look far enough ahead in four streams at once. */
        for (int ahead = 8 * LINE; large && ahead < 9 * LINE; ahead += 16) {
            __builtin_prefetch(job->grad + (at + ahead) * (job->grad_dtype == FP32 ? 4 : 2));
            for (int k = 0; k <= moments; k++) __builtin_prefetch(job->old[k] + at + ahead);
        }
        if (live) update_line(job, terms, moments, at, out);
        else for (int k = 0; k <= moments; k++) memmove(out[k], job->old[k] + at, sizeof staged[k]);
        for (int k = 0; streams && k <= moments; k++) store(job->new[k] + at, out[k], sizeof staged[k], 1);
        if (!job->params) continue;
        if (job->dtype == FP32) {
            store((float *)job->params + at, out[0], sizeof staged[0], large);
            continue;
        }
        if (job->dtype == FP16) for (int i = 0; i < LINE; i++) cast[i] = to_fp16(out[0][i]);
        else for (int i = 0; i < LINE; i++) cast[i] = to_bf16(out[0][i]);
        store(job->params + at, cast, sizeof cast, large);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}

void update(const Job *shared, int threads) {
    int large = shared->n_tiles * TILE >= BEYOND_CACHE;
    #pragma omp parallel for schedule(static) num_threads(threads) if (shared->n_tiles * TILE >= WORTH_THREADS)
    for (int64_t tile = 0; tile < shared->n_tiles; tile++) {
        const Job job = *shared; /* a copy, which the compiler knows that no store can change */
        if (job.moments == 0) update_tile(&job, 0, job.tiles + 3 * tile, large);
        else if (job.moments == 1) update_tile(&job, 1, job.tiles + 3 * tile, large);
        else update_tile(&job, 2, job.tiles + 3 * tile, large);
    }
}
