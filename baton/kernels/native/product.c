// Rows times weights that are held in bfloat16: at the memory's speed for few rows, and the cores' for many.
// Rows are float32, or bfloat16 where the CPU multiplies pairs of those. Depth is counted in a row's 32-bit words.
// A sum is taken in the same order whatever the other rows are, so a batch does not change a row's result.

#include "common.h"

// A task's sums stay in the second-level cache, and one panel's block of weights in the first.
enum { TASK_TILES = 20, TASK_PANELS = 512 / PANEL, BLOCK_WORDS = 256 * LANES };

count panel_width(void) { return PANEL; }
count multiplies_pairs(void) { return MULTIPLIES_PAIRS; }

typedef struct {
    const float *tiles;  // [blocks of depth][tiles][depth][rows of a tile]
    const uint32_t *panels;  // [panels][depth][panel_words]
    count rows, depth, height, panel_words, block_depth;
    bool in_pairs;
} Operands;

// Copies the rows of one tile into the order in which products read them.
static void gather_tile(float *tiles, const float *input, count stride, Operands all, count first_row) {
    count height = smaller(all.height, all.rows - first_row);
    for (count start = 0; start < all.depth; start += all.block_depth) {
        count depth = smaller(all.block_depth, all.depth - start);
        float *tile = tiles + start * all.rows + first_row * depth;
        for (count row = 0; row < height; row++)
            for (count k = 0; k < depth; k++) tile[k * height + row] = input[(first_row + row) * stride + start + k];
    }
}

// Adds up sums [panels][rows][PANEL] for some rows and panels, and fetches each block of weights during the one before.
static void multiply_task(float *sums, Operands all, count first_row, count rows, count first_panel, count panels) {
    count blocks = pieces(all.depth, all.block_depth), tiles = pieces(rows, all.height);
    bool is_streaming = tiles <= 2;  // then the weights are read in the order in which they lie
    for (count step = 0; step < panels * blocks; step++) {
        count panel = is_streaming ? step / blocks : step % panels;
        count start = all.block_depth * (is_streaming ? step % blocks : step / panels);
        count depth = smaller(all.block_depth, all.depth - start);
        const uint32_t *block = all.panels + ((first_panel + panel) * all.depth + start) * all.panel_words;
        count to_next = is_streaming ? depth : panel + 1 < panels ? all.depth : depth - panel * all.depth;
        Tile tile = {.depth = depth, .panel = block, .ahead = (const char *)(block + to_next * all.panel_words)};
        tile.ahead_step = pieces(all.panel_words * sizeof(word), tiles);
        for (count row = 0; row < rows; row += all.height) {
            tile.rows = smaller(all.height, rows - row);
            tile.left = all.tiles + start * all.rows + (first_row + row) * depth;
            tile.sums = sums + (panel * rows + row) * PANEL;
            if (MULTIPLIES_PAIRS && all.in_pairs) multiply_tile(tile, PAIRS, true);
            else multiply_tile(tile, NARROW_PANEL, true);
            tile.ahead += depth * tile.ahead_step;
        }
    }
}

// Adds the bias from `column` on to `length` sums, and writes them to their place in the output.
INLINE void finish(void *output, count place, float *sums, const void *bias, count column, count length, bool is_bfloat16) {
    if (bias) {
        float own[PANEL];
        load(own, bias, column, length, is_bfloat16);
        for (count i = 0; i < length; i++) sums[i] += own[i];
    }
    store(output, place, sums, length, is_bfloat16);
}

// output [rows, width] = input [rows, depth] times the weights, plus `bias` if there is one. `scratch` is like input.
void multiply(void *output, const float *input, count input_stride, const uint32_t *weights, const void *bias,
              float *scratch, count rows, count depth, count width, count is_bfloat16) {
    count panel_words = is_bfloat16 ? PANEL : LANES;
    Operands all = {scratch, weights, rows, depth, tile_height(rows), panel_words, BLOCK_WORDS / panel_words, is_bfloat16};
    count tiles = pieces(rows, all.height), all_panels = pieces(width, PANEL);
    count task_rows = all.height * pieces(tiles, pieces(tiles, TASK_TILES));
#pragma omp parallel for if (tiles > 2)
    for (count row = 0; row < rows; row += all.height) gather_tile(scratch, input, input_stride, all, row);
#pragma omp parallel
    {
        count groups = omp_get_num_threads() * pieces(all_panels, omp_get_num_threads() * TASK_PANELS);
        float sums[TASK_PANELS * TASK_TILES * TILE_ROWS * PANEL] ALIGNED;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (count first_row = 0; first_row < rows; first_row += task_rows) {
            for (count group = 0; group < groups; group++) {
                count first_panel = group * all_panels / groups, own_rows = smaller(task_rows, rows - first_row);
                count panels = (group + 1) * all_panels / groups - first_panel;
                memset(sums, 0, panels * own_rows * PANEL * sizeof(float));
                multiply_task(sums, all, first_row, own_rows, first_panel, panels);
                for (count row = 0; row < own_rows; row++) {
                    for (count panel = 0; panel < panels; panel++) {
                        count column = (first_panel + panel) * PANEL, place = (first_row + row) * width + column;
                        float *from = sums + (panel * own_rows + row) * PANEL;
                        if (column + PANEL <= width) finish(output, place, from, bias, column, PANEL, is_bfloat16);
                        else finish(output, place, from, bias, column, width - column, is_bfloat16);
                    }
                }
            }
        }
    }
}
