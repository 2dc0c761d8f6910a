// Decoding against a paged cache [slots, key heads, key then value], which is read and written where it lies.

#include "common.h"

enum { KEYS_AT_ONCE = 16 };

// Writes each token's keys and values to its slot. A slot of -1 is padding.
void cache_tokens(char *cache, const char *keys, count key_stride, const char *values, count value_stride,
                  const int64_t *slots, count tokens, count heads, count head_bytes) {
#pragma omp parallel for if (tokens > 64)
    for (count token = 0; token < tokens; token++) {
        for (count head = 0; head < heads && slots[token] >= 0; head++) {
            char *row = cache + (slots[token] * heads + head) * 2 * head_bytes;
            memcpy(row, keys + token * key_stride + head * head_bytes, head_bytes);
            memcpy(row + head_bytes, values + token * value_stride + head * head_bytes, head_bytes);
        }
    }
}

typedef float quarter __attribute__((vector_size(16)));

// Adds the lanes in fours: left to itself, the compiler adds them one by one.
INLINE float dot(const float *left, const float *right, count size) {
    union { floats whole; quarter parts[LANES / 4]; } sums = {0};
    count i = 0;
    for (; i + LANES <= size; i += LANES) sums.whole += *(const floats *)(left + i) * *(const floats *)(right + i);
    quarter four = sums.parts[0];
    for (int part = 1; part < LANES / 4; part++) four += sums.parts[part];
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (; i < size; i++) sum += left[i] * right[i];
    return sum;
}

INLINE count slot_of(uint32_t token, const int32_t *blocks, uint32_t block_size) {
    return (count)blocks[token / block_size] * block_size + token % block_size;
}

// Attends from the `group` heads of one token that share a key, to the keys from `first` up to `length`.
INLINE void attend_group(float *results, const float *queries, const void *cache, const int32_t *blocks,
                         count block_size, count row_stride, count first, count length, count group, const count size,
                         bool is_bfloat16) {
    float highest[group], total[group], scores[KEYS_AT_ONCE], rows[KEYS_AT_ONCE][2 * size] ALIGNED;
    for (count head = 0; head < group; head++) highest[head] = -1e30f, total[head] = 0;
    memset(results, 0, group * size * sizeof(float));
    for (count start = first; start < length; start += KEYS_AT_ONCE) {
        count keys = smaller(KEYS_AT_ONCE, length - start);
        for (count key = 0; key < keys; key++) {
            load(rows[key], cache, slot_of(start + key, blocks, block_size) * row_stride, 2 * size, is_bfloat16);
            if (start + key + KEYS_AT_ONCE >= length) continue;
            count item = is_bfloat16 ? 2 : 4, ahead = slot_of(start + key + KEYS_AT_ONCE, blocks, block_size);
            for (count byte = 0; byte < 2 * size * item; byte += CACHE_LINE)
                __builtin_prefetch((const char *)cache + ahead * row_stride * item + byte, 0, 2);
        }
        for (count head = 0; head < group; head++) {
            float before = highest[head], top = before, sum = 0, result[size];
            for (count key = 0; key < keys; key++) {
                scores[key] = dot(queries + head * size, rows[key], size);
                top = scores[key] > top ? scores[key] : top;
            }
#pragma omp simd reduction(+ : sum)
            for (count key = 0; key < keys; key++) sum += scores[key] = exponential(scores[key] - top);
            float fading = exponential(before - top);
            highest[head] = top, total[head] = total[head] * fading + sum;
            for (count i = 0; i < size; i++) result[i] = results[head * size + i] * fading;
            for (count key = 0; key < keys; key++)
#pragma omp simd
                for (count i = 0; i < size; i++) result[i] += scores[key] * rows[key][size + i];
            memcpy(results + head * size, result, sizeof result);
        }
    }
    for (count head = 0; head < group; head++)
        for (count i = 0; i < size; i++) results[head * size + i] /= total[head];
}

// Fills output [tokens, heads, size] for each request that has one token in this step, and passes over the others.
// `starts` has each request's first row, and `lengths` its tokens with this step's. A `window` of 0 is none.
void attend_paged(void *output, const void *queries, count query_stride, const char *cache, const int32_t *blocks,
                  count blocks_stride, const int32_t *starts, const int32_t *lengths, count requests, count block_size,
                  count window, count heads, count key_heads, count size, double scale, count is_bfloat16) {
    count group = heads / key_heads, row_stride = key_heads * 2 * size;
    // A token's heads lie side by side, so with enough requests one thread reads them all.
#pragma omp parallel for collapse(2) schedule(dynamic, requests >= 4 * omp_get_max_threads() ? key_heads : 1)
    for (count request = 0; request < requests; request++) {
        for (count key_head = 0; key_head < key_heads; key_head++) {
            count row = starts[request], length = lengths[request], first = window ? larger(0, length - window) : 0;
            if (starts[request + 1] != row + 1) continue;
            float own[group * size] ALIGNED, results[group * size] ALIGNED;
            const char *head_cache = cache + key_head * 2 * size * (is_bfloat16 ? 2 : 4);
            const int32_t *table = blocks + request * blocks_stride;
            load(own, queries, row * query_stride + key_head * group * size, group * size, is_bfloat16);
            for (count i = 0; i < group * size; i++) own[i] *= (float)scale;
            // The usual sizes get code of their own, in which a head stays in registers.
#define ATTEND(size) attend_group(results, own, head_cache, table, block_size, row_stride, first, length, group, size, is_bfloat16)
            if (size == 64) ATTEND(64);
            else if (size == 128) ATTEND(128);
            else ATTEND(size);
            store(output, (row * heads + key_head * group) * size, results, group * size, is_bfloat16);
        }
    }
}
