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

// Quantises input [rows, width] to int8, with a scale for each row. A row that holds a NaN gets that as its scale.
void quantise_rows(int8_t *output, float *scales, const void *input, count input_stride, count rows, count width,
                   count is_bfloat16) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        float values[width];
        load(values, input, row * input_stride, width, is_bfloat16);
        uint32_t largest = 0;  // without their signs, floats are in the order of their bits, and NaN comes last
        for (count i = 0; i < width; i++) {
            uint32_t magnitude = ((const word *)values)[i] & 0x7FFFFFFF;
            largest = magnitude > largest ? magnitude : largest;
        }
        float scale = (from_bits(largest) < 1e-12f ? 1e-12f : from_bits(largest)) / 127;
        int8_t *restrict quantised = output + row * width;
        for (count i = 0; i < width; i++) quantised[i] = (int32_t)rintf(values[i] / scale);
        scales[row] = scale;
    }
}

// output [rows, width] = the sums of an int8 product, times the scales of their row and of their column.
void scale_sums(void *output, count output_stride, const int32_t *sums, const float *row_scales,
                const float *column_scales, count rows, count width, count is_bfloat16) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (count row = 0; row < rows; row++) {
        float values[width];
        for (count i = 0; i < width; i++) values[i] = sums[row * width + i] * row_scales[row] * column_scales[i];
        store(output, row * output_stride, values, width, is_bfloat16);
    }
}
