// Attention of many queries to many keys, a block of keys at a time, with a running softmax in float32.
// Queries lie along the lanes of a vector, so the softmax needs no sum across lanes. Heads that share a key go together.

#include "common.h"

// Each task lays out all keys anew, so it takes as many queries as its thread's stack and cache can hold.
enum { BLOCK_KEYS = 8 * TILE_ROWS, TASK_VALUES = 128 * 1024 };

// The state of PANEL queries. `queries` and `results` are [head_size][PANEL].
typedef struct {
    float *queries, *results;
    float highest[PANEL], total[PANEL];  // of the scores so far, and of their exponentials below that
    int32_t first[PANEL], last[PANEL];  // the keys that each sees
} Panel;

static __attribute__((noinline)) void multiply_floats(Tile tile) { multiply_tile(tile, false); }

// Turns a block's scores [keys][PANEL] into weights, and rescales what the panel has summed so far.
static void weigh(Panel *panel, float *restrict scores, count first_key, count keys, count head_size) {
    float highest[PANEL], total[PANEL], fading[PANEL];
    memcpy(highest, panel->highest, sizeof highest);
    for (count key = 0; key < keys; key++) {
        int32_t index = first_key + key;
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            float score = (index >= panel->first[i]) & (index <= panel->last[i]) ? scores[key * PANEL + i] : -INFINITY;
            scores[key * PANEL + i] = score;
            highest[i] = score > highest[i] ? score : highest[i];
        }
    }
    for (int i = 0; i < PANEL; i++) fading[i] = exponential(panel->highest[i] - highest[i]), total[i] = 0;
    for (count key = 0; key < keys; key++) {
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            scores[key * PANEL + i] = exponential(scores[key * PANEL + i] - highest[i]);
            total[i] += scores[key * PANEL + i];
        }
    }
    for (int i = 0; i < PANEL; i++) panel->total[i] = panel->total[i] * fading[i] + total[i];
    memcpy(panel->highest, highest, sizeof highest);
    for (count channel = 0; channel < head_size; channel++)
#pragma omp simd
        for (int i = 0; i < PANEL; i++) panel->results[channel * PANEL + i] *= fading[i];
}

// Adds a block of keys and values, both in tiles, to a panel.
static void add_block(Panel *panel, const float *keys, const float *values, count first_key, count length, count size) {
    int is_seen = 0;
    for (int i = 0; i < PANEL; i++) is_seen |= (panel->first[i] < first_key + length) & (panel->last[i] >= first_key);
    if (!is_seen) return;
    float scores[BLOCK_KEYS * PANEL] ALIGNED;
    memset(scores, 0, sizeof scores);
    for (count key = 0; key < length; key += TILE_ROWS) {
        count rows = smaller(TILE_ROWS, length - key);
        multiply_floats((Tile){rows, size, keys + key * size, panel->queries, scores + key * PANEL});
    }
    weigh(panel, scores, first_key, length, size);
    for (count channel = 0; channel < size; channel += tile_height(size)) {
        count rows = smaller(tile_height(size), size - channel);
        multiply_floats((Tile){rows, length, values + channel * length, scores, panel->results + channel * PANEL});
    }
}

// Copies one key and its value into the tiles of a block of `length` keys.
INLINE void put_in_tiles(float *keys, float *values, const float *key, const float *value, count index, count length,
                         count size) {
    count first = index - index % TILE_ROWS, rows = smaller(TILE_ROWS, length - first), height = tile_height(size);
    for (count channel = 0; channel < size; channel++) keys[first * size + channel * rows + index - first] = key[channel];
    for (count channel = 0; channel < size; channel += height) {
        count channels = smaller(height, size - channel);
        memcpy(values + channel * length + index * channels, value + channel, channels * sizeof(float));
    }
}

// Writes output [tokens, heads, size], and the logarithms [tokens, heads] of the softmax's denominators.
// Key i is the token `slots[i]`, or without slots i. `ranges` [tokens, 2] has the first and last key that each sees.
void attend(void *output, float *logarithms, const void *query_data, count query_token_stride, count query_head_stride,
            const void *key_data, const void *value_data, count key_token_stride, count key_head_stride,
            count value_token_stride, count value_head_stride, const int64_t *slots, const int64_t *ranges,
            count tokens, count all_keys, count heads, count key_heads, count size, double scale, count is_bfloat16) {
    count group = heads / key_heads, all_rows = tokens * group;  // a row is one head of one token
    count tasks = larger(pieces(all_rows * size, TASK_VALUES), pieces(omp_get_max_threads(), key_heads));  // for each key head
    count task_rows = PANEL * larger(1, pieces(all_rows, tasks * PANEL));
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (count key_head = 0; key_head < key_heads; key_head++) {
        for (count first_row = 0; first_row < all_rows; first_row += task_rows) {
            count rows = smaller(task_rows, all_rows - first_row), used = pieces(rows, PANEL);
            count first_key = all_keys, last_key = 0;
            float memory[used][2][size * PANEL] ALIGNED, one[size], other[size];
            float keys[BLOCK_KEYS * size] ALIGNED, values[BLOCK_KEYS * size] ALIGNED;
            Panel panels[used];
            memset(memory, 0, sizeof memory);
            for (count row = 0; row < used * PANEL; row++) {
                count real = first_row + smaller(row, rows - 1);  // spare lanes repeat the last row
                count token = real / group, head = key_head * group + real % group, lane = row % PANEL;
                Panel *panel = panels + row / PANEL;
                panel->queries = memory[row / PANEL][0], panel->results = memory[row / PANEL][1];
                panel->highest[lane] = -1e30f, panel->total[lane] = 0;
                panel->first[lane] = ranges ? ranges[2 * token] : 0;
                panel->last[lane] = ranges ? ranges[2 * token + 1] : all_keys - 1;
                first_key = smaller(first_key, panel->first[lane]), last_key = larger(last_key, panel->last[lane]);
                load(one, query_data, token * query_token_stride + head * query_head_stride, size, is_bfloat16);
                for (count i = 0; i < size; i++) panel->queries[i * PANEL + lane] = one[i] * (float)scale;
            }
            for (count start = first_key - first_key % BLOCK_KEYS; start <= last_key; start += BLOCK_KEYS) {
                count length = smaller(BLOCK_KEYS, last_key + 1 - start);
                for (count index = 0; index < length; index++) {
                    count token = slots ? slots[start + index] : start + index;
                    load(one, key_data, token * key_token_stride + key_head * key_head_stride, size, is_bfloat16);
                    load(other, value_data, token * value_token_stride + key_head * value_head_stride, size, is_bfloat16);
                    put_in_tiles(keys, values, one, other, index, length, size);
                }
                for (count panel = 0; panel < used; panel++) add_block(panels + panel, keys, values, start, length, size);
            }
            for (count row = 0; row < rows; row++) {
                count real = first_row + row, lane = row % PANEL;
                count place = real / group * heads + key_head * group + real % group;
                Panel *panel = panels + row / PANEL;
                for (count i = 0; i < size; i++) one[i] = panel->results[i * PANEL + lane] / panel->total[lane];
                store(output, place * size, one, size, is_bfloat16);
                logarithms[place] = panel->highest[lane] + logf(panel->total[lane]);
            }
        }
    }
}
