/* The CPU kernels that add up gradients. Each loop is branch-free, so that the compiler vectorises it. */
#include "numbers.h"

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
