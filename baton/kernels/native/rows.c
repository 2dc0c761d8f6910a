// What a transformer does to each row between its products, in one pass over the row.

#include "common.h"

enum { WORTH_THREADS = 16384 };  // values

// RMS norm of input [rows, width]. With a `residual`, that is added first, and the sum is written to `summed`.
void rms_norm(void *output, void *summed, const void *input, const void *residual, const void *weight, count rows,
              count width, double epsilon, count is_bfloat16) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        float values[width], other[width], squares = 0;
        load(values, input, row * width, width, is_bfloat16);
        if (residual) {
            load(other, residual, row * width, width, is_bfloat16);
            for (count i = 0; i < width; i++) values[i] += other[i];
            store(summed, row * width, values, width, is_bfloat16);
        }
#pragma omp simd reduction(+ : squares)
        for (count i = 0; i < width; i++) squares += values[i] * values[i];
        float scale = 1 / sqrtf(squares / width + (float)epsilon);
        load(other, weight, 0, width, is_bfloat16);
        for (count i = 0; i < width; i++) values[i] = values[i] * scale * other[i];
        store(output, row * width, values, width, is_bfloat16);
    }
}

// output [rows, width] = silu(gate) * up, from input [rows, gate then up].
void silu_gate(void *output, const void *input, count rows, count width, count is_bfloat16) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        float gate[width], up[width];
        load(gate, input, 2 * row * width, width, is_bfloat16);
        load(up, input, (2 * row + 1) * width, width, is_bfloat16);
        for (count i = 0; i < width; i++) gate[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
        store(output, row * width, gate, width, is_bfloat16);
    }
}

// Rope on input [rows, heads, size]. `table` [positions, turned] has the cosines and then the sines, and channel i
// pairs with channel i + turned / 2. Channels past `turned` stay as they are.
void rotate(void *output, const void *input, count input_stride, const int64_t *positions, const void *table,
            count rows, count heads, count size, count turned, count is_bfloat16) {
    count half = turned / 2;
#pragma omp parallel for if (rows * heads * size > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        float angles[turned], values[size];
        load(angles, table, positions[row] * turned, turned, is_bfloat16);
        for (count head = 0; head < heads; head++) {
            load(values, input, row * input_stride + head * size, size, is_bfloat16);
#pragma omp simd
            for (count i = 0; i < half; i++) {
                float first = values[i], second = values[half + i];
                values[i] = first * angles[i] - second * angles[half + i];
                values[half + i] = second * angles[i] + first * angles[half + i];
            }
            store(output, (row * heads + head) * size, values, size, is_bfloat16);
        }
    }
}
