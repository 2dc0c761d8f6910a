// Attention of many queries to many keys, a block of keys at a time, with a running softmax in float32.
// Queries lie along the lanes of a vector, so the softmax needs no sum across lanes. Heads that share a key go together.
// Where the CPU multiplies pairs of bfloat16, which is twice as fast, queries, keys, values and weights are held as pairs.

#include "common.h"

// Each task lays out all keys anew, so it takes as many queries as its thread's stack and cache can hold.
enum { BLOCK_KEYS = 8 * TILE_ROWS, TASK_VALUES = 128 * 1024 };

// How one call's heads are held and multiplied.
typedef struct {
    count size, depth;  // the channels of a head, and the 32-bit words that they take
    float scale;
    bool is_bfloat16, in_pairs;
} Heads;

// The state of PANEL queries. `queries` is [depth][PANEL], and `results` [size][PANEL].
typedef struct {
    float *queries, *results;
    float highest[PANEL], total[PANEL];  // of the scores so far, and of their exponentials below that
    int32_t first[PANEL], last[PANEL];  // the keys that each sees
} Panel;

static __attribute__((noinline)) void multiply(Tile tile, bool in_pairs) {
    if (MULTIPLIES_PAIRS && in_pairs) multiply_tile(tile, PAIRS, false);
    else multiply_tile(tile, FLOATS, false);
}

// Reads a head's `depth` words.
INLINE void load_head(float *head, const void *tensor, count offset, Heads form) {
    if (form.in_pairs) memcpy(head, (const uint16_t *)tensor + offset, form.depth * sizeof(float));
    else load(head, tensor, offset, form.size, form.is_bfloat16);
}

// Rounds rows 2i and 2i + 1 of `weights` [keys][PANEL] to bfloat16, into row i. After an odd last row come zeros.
INLINE void pair_up(float *weights, count keys) {
    words *vectors = (words *)weights;
    for (count i = 0; i < 2 * pieces(keys, 2); i++) {
        count even = 2 * i - i % 2;
        vectors[i] = (vectors[even] + 0x8000) >> 16 | ((vectors[even + 2] + 0x8000) & 0xFFFF0000);
    }
}

// Turns a block's scores [keys][PANEL] into weights, and rescales what the panel has summed so far.
static void weigh(Panel *panel, float *restrict scores, count first_key, count keys, Heads form) {
    float highest[PANEL], total[PANEL], fading[PANEL];
    memcpy(highest, panel->highest, sizeof highest);
    for (count key = 0; key < keys; key++) {
        int32_t index = first_key + key;
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            bool is_seen = (index >= panel->first[i]) & (index <= panel->last[i]);
            float score = is_seen ? scores[key * PANEL + i] * form.scale : -INFINITY;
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
    for (count channel = 0; channel < form.size; channel++)
#pragma omp simd
        for (int i = 0; i < PANEL; i++) panel->results[channel * PANEL + i] *= fading[i];
}

// Adds a block of keys and values, both in tiles, to a panel.
static void add_block(Panel *panel, const float *keys, const float *values, count first_key, count length, Heads form) {
    int is_seen = 0;
    for (int i = 0; i < PANEL; i++) is_seen |= (panel->first[i] < first_key + length) & (panel->last[i] >= first_key);
    if (!is_seen) return;
    float scores[BLOCK_KEYS * PANEL] ALIGNED;
    memset(scores, 0, sizeof scores);
    for (count key = 0; key < length; key += TILE_ROWS) {
        count rows = smaller(TILE_ROWS, length - key);
        multiply((Tile){rows, form.depth, keys + key * form.depth, panel->queries, scores + key * PANEL}, form.in_pairs);
    }
    weigh(panel, scores, first_key, length, form);
    if (form.in_pairs) pair_up(scores, length);
    count depth = form.in_pairs ? pieces(length, 2) : length;
    for (count channel = 0; channel < form.size; channel += tile_height(form.size)) {
        count rows = smaller(tile_height(form.size), form.size - channel);
        multiply((Tile){rows, depth, values + channel * depth, scores, panel->results + channel * PANEL}, form.in_pairs);
    }
}

// Copies one key into the tiles of a block of `length` keys.
INLINE void put_key(float *keys, const float *key, count index, count length, Heads form) {
    count first = index - index % TILE_ROWS, rows = smaller(TILE_ROWS, length - first);
    for (count k = 0; k < form.depth; k++) keys[first * form.depth + k * rows + index - first] = key[k];
}

// Copies one value, in float32, into the tiles of a block of `length` values. In pairs, it joins the one before it.
INLINE void put_value(float *values, const float *value, count index, count length, Heads form) {
    count height = tile_height(form.size), depth = form.in_pairs ? pieces(length, 2) : length;
    for (count channel = 0; channel < form.size; channel += height) {
        count channels = smaller(height, form.size - channel);
        word *to = (word *)values + channel * depth + (form.in_pairs ? index / 2 : index) * channels;
        const word *from = (const word *)value + channel;
        if (!form.in_pairs) memcpy(to, from, channels * sizeof(word));
        else for (count i = 0; i < channels; i++) to[i] = index % 2 ? to[i] | from[i] : from[i] >> 16;
    }
}

// Writes output [tokens, heads, size], and the logarithms [tokens, heads] of the softmax's denominators.
// Key i is the token `slots[i]`, or without slots i. `ranges` [tokens, 2] has the first and last key that each sees.
void attend(void *output, float *logarithms, const void *query_data, count query_token_stride, count query_head_stride,
            const void *key_data, const void *value_data, count key_token_stride, count key_head_stride,
            count value_token_stride, count value_head_stride, const int64_t *slots, const int64_t *ranges,
            count tokens, count all_keys, count heads, count key_heads, count size, double scale, count is_bfloat16) {
    bool in_pairs = MULTIPLIES_PAIRS && is_bfloat16 && size % 2 == 0;
    Heads form = {size, in_pairs ? size / 2 : size, scale, is_bfloat16, in_pairs};
    count group = heads / key_heads, all_rows = tokens * group;  // a row is one head of one token
    count tasks = larger(pieces(all_rows * size, TASK_VALUES), pieces(omp_get_max_threads(), key_heads));  // for each key head
    count task_rows = PANEL * larger(1, pieces(all_rows, tasks * PANEL));
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (count key_head = 0; key_head < key_heads; key_head++) {
        for (count first_row = 0; first_row < all_rows; first_row += task_rows) {
            count rows = smaller(task_rows, all_rows - first_row), used = pieces(rows, PANEL);
            count first_key = all_keys, last_key = 0;
            float memory[used][2][size * PANEL] ALIGNED, one[size];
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
                load_head(one, query_data, token * query_token_stride + head * query_head_stride, form);
                for (count i = 0; i < form.depth; i++) panel->queries[i * PANEL + lane] = one[i];
            }
            for (count start = first_key - first_key % BLOCK_KEYS; start <= last_key; start += BLOCK_KEYS) {
                count length = smaller(BLOCK_KEYS, last_key + 1 - start);
                for (count index = 0; index < length; index++) {
                    count token = slots ? slots[start + index] : start + index;
                    load_head(one, key_data, token * key_token_stride + key_head * key_head_stride, form);
                    put_key(keys, one, index, length, form);
                    load(one, value_data, token * value_token_stride + key_head * value_head_stride, size, is_bfloat16);
                    put_value(values, one, index, length, form);
                }
                for (count panel = 0; panel < used; panel++) add_block(panels + panel, keys, values, start, length, form);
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
