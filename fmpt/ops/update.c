/* The fused update. Each loop is branch-free, so that the compiler vectorises it for any processor. */
#if defined(__AVX512F__) && !defined(__clang__)
#pragma GCC target("prefer-vector-width=512") /* with codecs, arithmetic and not memory bounds the update */
#endif
#include "numbers.h"
#include "codecs.h"
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define BEYOND_CACHE 262144
enum { SGD, MOMENTUM, ADAM, ADAMW, LION };

typedef struct { double lr_scale, decay, beta1, beta2, eps, nesterov, log_beta1, log_beta2; } Settings;

typedef struct {
    const int64_t *tiles;
    const char *grad;
    Slot old[3], new[3]; /* master, then the moments */
    const uint16_t *old_params; /* if the master is a correction */
    uint16_t *params;
    const float *factor, *lr;
    const uint8_t *live;
    const int64_t *count;
    const Settings *settings;
    int64_t n_tiles, grad_dtype, dtype, rule, codecs[3];
} Job;

INLINE int moments_of(int rule) { return rule == SGD ? 0 : rule == ADAM || rule == ADAMW ? 2 : 1; }

/* What is fixed for all values of one weight. */
typedef struct { float factor, keep, pull, beta1, beta2, rest1, rest2, eps, rate, unbias, of_grad, of_velocity; } Terms;

INLINE Terms terms_of(const Job *job, int64_t weight) {
    Settings s = job->settings[weight];
    double lr = *job->lr * s.lr_scale, count = job->count[weight];
    int adam = moments_of(job->rule) == 2, decoupled = job->rule == ADAMW || job->rule == LION;
    return (Terms){
        .factor = *job->factor, .keep = decoupled ? 1 - lr * s.decay : 1, .pull = decoupled ? 0 : s.decay,
        .beta1 = s.beta1, .beta2 = s.beta2, .rest1 = 1 - s.beta1, .rest2 = 1 - s.beta2, .eps = s.eps,
        .rate = adam ? lr / (1 - pow(s.beta1, count)) : lr,
        .unbias = adam ? 1 / sqrt(1 - pow(s.beta2, count)) : 1,
        .of_grad = s.nesterov, .of_velocity = s.nesterov ? s.beta1 : 1,
    };
}

/* Updates the block at `at`, from `in` to `out`. They may be the same. */
INLINE void update_block(const Job *job, Terms t, int rule, int64_t at, float *const in[3], float *const out[3]) {
    float widened[BLOCK];
    const float *grad = job->grad_dtype == FP32 ? (const float *)job->grad + at : widened;
    if (job->grad_dtype == FP16) EACH_LANE widened[i] = load(job->grad, FP16, at + i);
    if (job->grad_dtype == BF16) EACH_LANE widened[i] = load(job->grad, BF16, at + i);
    EACH_LANE {
        float w = in[0][i], g = grad[i] * t.factor + t.pull * w;
        if (rule == MOMENTUM) {
            out[1][i] = t.beta1 * in[1][i] + g;
            g = t.of_grad * g + t.of_velocity * out[1][i];
        } else if (rule == LION) {
            float mixed = t.beta1 * in[1][i] + t.rest1 * g;
            out[1][i] = t.beta2 * in[1][i] + t.rest2 * g;
            g = (mixed > 0) - (mixed < 0);
        } else if (rule != SGD) {
            out[1][i] = in[1][i] + t.rest1 * (g - in[1][i]);
            out[2][i] = t.beta2 * in[2][i] + t.rest2 * g * g;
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

INLINE void store_rounded(const Job *job, int64_t at, const float *master, int past_cache) {
    uint16_t cast[BLOCK];
    if (job->dtype == FP32) return store((float *)job->params + at, master, 4 * BLOCK, past_cache);
    if (job->dtype == FP16) EACH_LANE cast[i] = to_fp16(master[i]);
    else EACH_LANE cast[i] = to_bf16(master[i]);
    store(job->params + at, cast, sizeof cast, past_cache);
}

INLINE int width_of(int codec) { return codec == PLAIN ? 4 : codec == EXACT_CORRECTION ? 2 : 1; }

/* A weight that is not updated keeps its very codes. */
INLINE void keep_tile(const Job *job, int64_t start, int64_t length) {
    for (int k = 0; k <= moments_of(job->rule); k++) {
        int codec = job->codecs[k], width = width_of(codec), per_block = codec == EXACT_CORRECTION ? 8 : codec >= MEAN ? 4 : 0;
        memmove((char *)job->new[k].codes + start * width, (char *)job->old[k].codes + start * width, length * width);
        int64_t first = start / BLOCK * per_block;
        if (per_block) memmove((char *)job->new[k].blocks + first, (char *)job->old[k].blocks + first, length / BLOCK * per_block);
    }
    if (job->old_params) memmove(job->params + start, job->old_params + start, 2 * length);
    else for (int64_t at = start; job->params && at < start + length; at += BLOCK) store_rounded(job, at, (float *)job->old[0].codes + at, 0);
}

/* The processor does not look far enough ahead in four streams at once. */
INLINE void prefetch(const void *values, int width, int64_t at) {
    for (int line = 0; line < width; line++) __builtin_prefetch((const char *)values + (at + 8 * BLOCK) * width + 64 * line);
}

INLINE void update_plain_tile(const Job *job, int rule, const int64_t *tile, int large) {
    int moments = moments_of(rule), streams = large && job->new[0].codes != job->old[0].codes;
    Terms terms = terms_of(job, tile[2]);
    for (int64_t at = tile[0]; at < tile[0] + tile[1]; at += BLOCK) {
        float staged[3][BLOCK], *in[3], *out[3];
        for (int k = 0; k <= moments; k++) {
            in[k] = (float *)job->old[k].codes + at;
            out[k] = streams ? staged[k] : (float *)job->new[k].codes + at;
            if (large) prefetch(job->old[k].codes, 4, at);
        }
        if (large) prefetch(job->grad, job->grad_dtype == FP32 ? 4 : 2, at);
        update_block(job, terms, rule, at, in, out);
        for (int k = 0; streams && k <= moments; k++) store((float *)job->new[k].codes + at, out[k], sizeof staged[k], 1);
        if (job->params) store_rounded(job, at, out[0], large);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Here arithmetic takes longer than memory. Each stage runs over a few blocks, so that they need not wait for each other. */
#define RUN 512
#define EACH_BLOCK for (int64_t b = 0; b < length; b += BLOCK)
/* Calls `function` with the codec and the dtype as constants, so that its loops have no branch. */
#define CORRECTIONS(function, ...) do { \
    if (job->codecs[0] == SHORT_CORRECTION && job->dtype == BF16) EACH_BLOCK function(__VA_ARGS__, SHORT_CORRECTION, BF16); \
    if (job->codecs[0] == SHORT_CORRECTION && job->dtype == FP16) EACH_BLOCK function(__VA_ARGS__, SHORT_CORRECTION, FP16); \
    if (job->codecs[0] == EXACT_CORRECTION && job->dtype == BF16) EACH_BLOCK function(__VA_ARGS__, EXACT_CORRECTION, BF16); \
    if (job->codecs[0] == EXACT_CORRECTION && job->dtype == FP16) EACH_BLOCK function(__VA_ARGS__, EXACT_CORRECTION, FP16); \
} while (0)

INLINE void update_run(const Job *job, Terms terms, int rule, int64_t at, int64_t length, float staged[3][RUN]) {
    EACH_BLOCK {
        float *in[3], *out[3];
        for (int k = 0; k <= moments_of(rule); k++) {
            in[k] = job->codecs[k] ? staged[k] + b : (float *)job->old[k].codes + at + b;
            out[k] = job->codecs[k] ? staged[k] + b : (float *)job->new[k].codes + at + b;
            prefetch(job->old[k].codes, width_of(job->codecs[k]), at + b);
        }
        prefetch(job->grad, job->grad_dtype == FP32 ? 4 : 2, at + b);
        if (job->old_params) prefetch(job->old_params, 2, at + b);
        update_block(job, terms, rule, at + b, in, out);
    }
}

INLINE void update_encoded_tile(const Job *job, const int64_t *tile) {
    Terms terms = terms_of(job, tile[2]);
    uint32_t turn = (uint32_t)job->count[tile[2]] * 40503;
    int32_t nudges[BLOCK];
    float thresholds[3][BLOCK], staged[3][RUN] __attribute__((aligned(64)));
    EACH_LANE nudges[i] = (dither(turn, job->codecs[0], i) - 128) * 31 >> 5;
    for (int k = 1; k < 3; k++) EACH_LANE thresholds[k][i] = (dither(turn, job->codecs[k], i) + 0.5f) / 256;

    for (int64_t at = tile[0]; at < tile[0] + tile[1]; at += RUN) {
        int64_t length = least(RUN, tile[0] + tile[1] - at);
        CORRECTIONS(decode_master, staged[0] + b, job->old[0], job->old_params, at + b);
        if (job->codecs[1]) EACH_BLOCK decode_moment(staged[1] + b, job->old[1], MEAN, at + b);
        if (job->codecs[2]) EACH_BLOCK decode_moment(staged[2] + b, job->old[2], SQUARES, at + b);

        if (job->rule == SGD) update_run(job, terms, SGD, at, length, staged);
        else if (job->rule == MOMENTUM) update_run(job, terms, MOMENTUM, at, length, staged);
        else if (job->rule == LION) update_run(job, terms, LION, at, length, staged);
        else update_run(job, terms, ADAM, at, length, staged);

        for (int k = 1; k < 3; k++) if (job->codecs[k]) EACH_BLOCK find_largest(job->new[k], staged[k] + b, at + b);
        CORRECTIONS(encode_master, job->new[0], job->params, staged[0] + b, nudges, at + b);
        if (!job->codecs[0] && job->params) EACH_BLOCK store_rounded(job, at + b, (float *)job->new[0].codes + at + b, 0);
        if (job->codecs[1]) EACH_BLOCK encode_moment(job->new[1], staged[1] + b, MEAN, at + b, thresholds[1]);
        if (job->codecs[2]) EACH_BLOCK encode_moment(job->new[2], staged[2] + b, SQUARES, at + b, thresholds[2]);
    }
}

void update(const Job *shared, int threads) {
    int large = shared->n_tiles * TILE >= BEYOND_CACHE;
    #pragma omp parallel for schedule(static) num_threads(threads) if (shared->n_tiles * TILE >= WORTH_THREADS)
    for (int64_t number = 0; number < shared->n_tiles; number++) {
        const Job job = *shared; /* a copy, which the compiler knows that no store can change */
        const int64_t *tile = job.tiles + 3 * number;
        if (!job.live[tile[2]]) keep_tile(&job, tile[0], tile[1]);
        else if (job.codecs[0] || job.codecs[1]) update_encoded_tile(&job, tile);
        else if (job.rule == SGD) update_plain_tile(&job, SGD, tile, large);
        else if (job.rule == MOMENTUM) update_plain_tile(&job, MOMENTUM, tile, large);
        else if (job.rule == LION) update_plain_tile(&job, LION, tile, large);
        else update_plain_tile(&job, ADAM, tile, large);
    }
}
