// What the kernels share: vectors of the machine's width, number types, and the tile that all products are made of.
// Sums are always in float32. An argument `is_bfloat16` says that the tensors are bfloat16 and not float32.

#include <math.h>
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

// A tile is two vectors wide, and as high as the registers allow. With 14 rows, GCC keeps a sum in memory.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 12 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_ROWS = 6 };
#else
enum { LANES = 4, TILE_ROWS = 6 };
#endif
enum { PANEL = 2 * LANES, CACHE_LINE = 64 };

typedef int64_t count;
typedef uint32_t word __attribute__((may_alias));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(CACHE_LINE)))

INLINE count smaller(count a, count b) { return a < b ? a : b; }
INLINE count larger(count a, count b) { return a > b ? a : b; }
INLINE count pieces(count whole, count piece) { return (whole + piece - 1) / piece; }

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Reads `length` values of a tensor, from `offset` on.
INLINE void load(float *restrict values, const void *tensor, count offset, count length, bool is_bfloat16) {
    if (is_bfloat16)
        for (count i = 0; i < length; i++) values[i] = from_bits((uint32_t)((const uint16_t *)tensor)[offset + i] << 16);
    else
        for (count i = 0; i < length; i++) values[i] = ((const float *)tensor)[offset + i];
}

// Writes `length` values into a tensor. bfloat16 is rounded to the nearest even, and a NaN stays one.
INLINE void store(void *tensor, count offset, const float *restrict values, count length, bool is_bfloat16) {
    if (!is_bfloat16) {
        for (count i = 0; i < length; i++) ((float *)tensor)[offset + i] = values[i];
        return;
    }
    for (count i = 0; i < length; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        ((uint16_t *)tensor)[offset + i] = isnan(values[i]) ? 0x7FC0 : rounded;
    }
}

// e to the x, to about one unit in the last place, in a form that the compiler can vectorise. It is 0 below -87.
INLINE float exponential(float x) {
    float bounded = x < -87 ? -87 : x;
    bounded = bounded > 88 ? 88 : bounded;
    float twos = rintf(bounded * 1.44269504f);
    float rest = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1.f / 5040;
    series = series * rest + 1.f / 720;
    series = series * rest + 1.f / 120;
    series = series * rest + 1.f / 24;
    series = series * rest + 1.f / 6;
    series = series * rest + 0.5f;
    series = series * rest + 1;
    series = series * rest + 1;
    return x < -87 ? 0 : series * from_bits((uint32_t)((int32_t)twos + 127) << 23);
}

// Adds products of pairs: each 32 bits of `pairs` and of `other` are two bfloat16, and both products go into one sum.
#if defined(__AVX512BF16__)
enum { MULTIPLIES_PAIRS = true };
INLINE floats add_pair_products(floats sums, floats pairs, float other) {
    return _mm512_dpbf16_ps(sums, (__m512bh)pairs, (__m512bh)_mm512_set1_ps(other));
}
#else
enum { MULTIPLIES_PAIRS = false };
INLINE floats add_pair_products(floats sums, floats pairs, float other) { __builtin_trap(); }
#endif

// What the operands of a tile hold.
typedef enum {
    FLOATS,
    NARROW_PANEL,  // the panel is bfloat16, with column i and column i + LANES in one word
    PAIRS,  // both are bfloat16, with two steps of depth in one word; only if MULTIPLIES_PAIRS
} Format;

// The operands of one tile: sums [rows, PANEL] += left [depth, rows] transposed, times panel [depth, PANEL].
typedef struct {
    count rows, depth;
    const float *left;
    const void *panel;
    float *sums;
    const char *ahead;  // memory to fetch meanwhile, at `ahead_step` bytes for each unit of depth
    count ahead_step;
} Tile;

INLINE void multiply_rows(Tile tile, const int rows, const Format format, const bool fetches_ahead) {
    floats *sums = (floats *)tile.sums, low[TILE_ROWS], high[TILE_ROWS];
    _Pragma("GCC unroll 16") for (int row = 0; row < rows; row++) low[row] = sums[2 * row], high[row] = sums[2 * row + 1];
    for (count k = 0; k < tile.depth; k++) {
        floats first, second;
        if (format == NARROW_PANEL) {
            words pairs = ((const words *)tile.panel)[k];
            first = (floats)(pairs << 16), second = (floats)(pairs & 0xFFFF0000);
        } else {
            first = ((const floats *)tile.panel)[2 * k], second = ((const floats *)tile.panel)[2 * k + 1];
        }
        if (fetches_ahead) __builtin_prefetch(tile.ahead + k * tile.ahead_step, 0, 2);
        if (fetches_ahead && format == PAIRS) __builtin_prefetch(tile.ahead + k * tile.ahead_step + CACHE_LINE, 0, 2);
        _Pragma("GCC unroll 16") for (int row = 0; row < rows; row++) {
            float left = tile.left[k * rows + row];
            if (format == PAIRS) {
                low[row] = add_pair_products(low[row], first, left);
                high[row] = add_pair_products(high[row], second, left);
            } else {
                low[row] += first * left;
                high[row] += second * left;
            }
        }
    }
    _Pragma("GCC unroll 16") for (int row = 0; row < rows; row++) sums[2 * row] = low[row], sums[2 * row + 1] = high[row];
}

// Multiplies a tile. Each height gets code of its own, so that all its sums stay in registers.
INLINE void multiply_tile(Tile tile, const Format format, const bool fetches_ahead) {
#define HEIGHT(rows) case rows: if (rows <= TILE_ROWS) multiply_rows(tile, rows, format, fetches_ahead); break
    switch (tile.rows) {
        HEIGHT(1); HEIGHT(2); HEIGHT(3); HEIGHT(4); HEIGHT(5); HEIGHT(6); HEIGHT(7);
        HEIGHT(8); HEIGHT(9); HEIGHT(10); HEIGHT(11); HEIGHT(12); HEIGHT(13); HEIGHT(14);
    }
}

// The height at which these rows make the fewest tiles, all about as high.
INLINE count tile_height(count rows) { return pieces(rows, pieces(rows, TILE_ROWS)); }
