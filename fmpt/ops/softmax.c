/* The softmax of rows of logits, and its gradient. A row is read twice, the second time from the cache. */
#include "numbers.h"

enum { SPAN = 2048, LANES = 32 }; /* a span is summed in fp32, and spans in fp64 */

typedef struct {
    char *logits;
    const int64_t *labels;
    float *summary;
    const float *class_weights, *pull;
    int64_t rows, classes, dtype, summarise, capped;
    double scale, cap;
} Softmax;

/* e^x for x below 80, as 2^n times a Taylor series. It is 0 below -60, which keeps slow subnormals out of products. */
INLINE float exp_of(float x) {
    float shifted = x * 1.442695041f + 0x1.8p23f; /* rounds, and leaves n in the low bits */
    float n = shifted - 0x1.8p23f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, the first with few bits */
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -60 ? 0 : series * float_of((bits_of(shifted) + 127) << 23);
}

INLINE float tanh_of(float x) { return 1 - 2 / (exp_of(x > 20 ? 40 : 2 * x) + 1); }

/* z for `count` classes from `start` on. */
__attribute__((noinline)) /* one copy of these loops is enough, and quicker to build */
static void read_span(const Softmax *job, const char *row, int64_t start, int count, float *restrict z) {
    float scale = job->scale, cap = job->cap;
    if (job->dtype == FP32) for (int i = 0; i < count; i++) z[i] = scale * load(row, FP32, start + i);
    else if (job->dtype == FP16) for (int i = 0; i < count; i++) z[i] = scale * load(row, FP16, start + i);
    else for (int i = 0; i < count; i++) z[i] = scale * load(row, BF16, start + i);
    if (job->capped) for (int i = 0; i < count; i++) z[i] = cap * tanh_of(z[i]);
}

static void write_span(const Softmax *job, char *row, int64_t start, int count, const float *restrict grad) {
    uint16_t *narrow = (uint16_t *)row + start;
    if (job->dtype == FP32) memcpy((float *)row + start, grad, 4 * count);
    else if (job->dtype == FP16) for (int i = 0; i < count; i++) narrow[i] = to_fp16(grad[i]);
    else for (int i = 0; i < count; i++) narrow[i] = to_bf16(grad[i]);
}

INLINE int span_at(const Softmax *job, int64_t start) { return job->classes - start < SPAN ? job->classes - start : SPAN; }

/* Reductions go lane by lane, which compilers vectorise well, and in which the bits depend on no vector width. */
INLINE float highest(const float *z, int count) {
    float lanes[LANES], top = -3e38f; /* finite, so that a span of -inf adds nothing */
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = top;
    for (int i = 0; i < count; i += LANES) {
        #pragma omp simd
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = z[i + lane] > lanes[lane] ? z[i + lane] : lanes[lane];
    }
    for (int lane = 0; lane < LANES; lane++) top = lanes[lane] > top ? lanes[lane] : top;
    return top;
}

INLINE float sum_of_exps(const float *z, int count, float top) {
    float lanes[LANES] = {0}, sum = 0;
    for (int i = 0; i < count; i += LANES) {
        #pragma omp simd
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += exp_of(z[i + lane] - top);
    }
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

INLINE float dot(const float *z, const float *weights, int count) {
    float lanes[LANES] = {0}, sum = 0;
    int whole = count / LANES * LANES;
    for (int i = 0; i < whole; i += LANES) {
        #pragma omp simd
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += z[i + lane] * weights[i + lane];
    }
    for (int i = whole; i < count; i++) sum += z[i] * weights[i];
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

INLINE void summarise(const Softmax *job, const char *row, int64_t label, float *summary) {
    float z[SPAN], top = -3e38f, picked = 0;
    double total = 0, weighted = 0;
    for (int64_t start = 0; start < job->classes; start += SPAN) {
        int count = span_at(job, start);
        read_span(job, row, start, count, z);
        for (int i = count; i % LANES; i++) z[i] = -INFINITY;
        float higher = highest(z, count);
        if (higher > top) total *= exp((double)top - higher), top = higher;
        total += sum_of_exps(z, count, top);
        if (label >= start && label < start + count) picked = z[label - start];
        if (job->class_weights) weighted += dot(z, job->class_weights + start, count);
    }
    summary[0] = top + log(total), summary[1] = picked, summary[2] = weighted;
}

INLINE void differentiate(const Softmax *job, char *row, int64_t label, float normaliser, const float *pull) {
    float z[SPAN], grad[SPAN], cap = job->cap, slope = job->scale * job->cap;
    float of_normaliser = pull[0] * slope, of_label = pull[1] * slope, of_all = pull[2] * slope;
    for (int64_t start = 0; start < job->classes; start += SPAN) {
        int count = span_at(job, start);
        read_span(job, row, start, count, z);
        for (int i = 0; i < count; i++) grad[i] = of_normaliser * exp_of(z[i] - normaliser);
        if (label >= start && label < start + count) grad[label - start] += of_label;
        if (job->class_weights) for (int i = 0; i < count; i++) grad[i] += of_all * job->class_weights[start + i];
        if (job->capped) for (int i = 0; i < count; i++) grad[i] *= 1 - (z[i] / cap) * (z[i] / cap);
        write_span(job, row, start, count, grad);
    }
}

void softmax(const Softmax *shared, int threads) {
    #pragma omp parallel for schedule(static) num_threads(threads) if (shared->rows * shared->classes >= WORTH_THREADS)
    for (int64_t at = 0; at < shared->rows; at++) {
        const Softmax job = *shared; /* a copy, which the compiler knows that no store can change */
        char *row = job.logits + at * job.classes * (job.dtype == FP32 ? 4 : 2);
        if (job.summarise) summarise(&job, row, job.labels[at], job.summary + 3 * at);
        if (job.pull) differentiate(&job, row, job.labels[at], job.summary[3 * at], job.pull + 3 * at);
    }
}
