// Float32 rows times weights that are held in bfloat16: at the memory's speed for few rows, and the cores' for many.
// A sum is taken in the same order whatever the other rows are, so a batch does not change a row's result.

#include "common.h"

// A task's sums stay in the second-level cache, and one panel's block of weights in the first.
enum { TASK_TILES = 20, TASK_PANELS = 512 / PANEL, BLOCK_DEPTH = 256 };

count panel_width(void) { return PANEL; }

typedef struct {
    const float *tiles;  // [blocks of depth][tiles][depth][rows of a tile]
    const uint32_t *panels;  // [panels][depth][LANES]
    count rows, depth, height;
} Operands;

// Copies the rows of one tile into the order in which products read them.
static void gather_tile(float *tiles, const float *input, count stride, Operands all, count first_row) {
    count height = smaller(all.height, all.rows - first_row);
    for (count start = 0; start < all.depth; start += BLOCK_DEPTH) {
        count depth = smaller(BLOCK_DEPTH, all.depth - start);
        float *tile = tiles + start * all.rows + first_row * depth;
        for (count row = 0; row < height; row++)
            for (count k = 0; k < depth; k++) tile[k * height + row] = input[(first_row + row) * stride + start + k];
    }
}

// Adds up sums [panels][rows][PANEL] for some rows and panels, and fetches each block of weights during the one before.
static void multiply_task(float *sums, Operands all, count first_row, count rows, count first_panel, count panels) {
    count blocks = pieces(all.depth, BLOCK_DEPTH), tiles = pieces(rows, all.height);
    bool is_streaming = tiles <= 2;  // then the weights are read in the order in which they lie
    for (count step = 0; step < panels * blocks; step++) {
        count panel = is_streaming ? step / blocks : step % panels;
        count start = BLOCK_DEPTH * (is_streaming ? step % blocks : step / panels);
        count depth = smaller(BLOCK_DEPTH, all.depth - start);
        const uint32_t *block = all.panels + ((first_panel + panel) * all.depth + start) * LANES;
        count to_next = is_streaming ? depth : panel + 1 < panels ? all.depth : depth - panel * all.depth;
        Tile tile = {.depth = depth, .panel = block, .ahead = (const char *)(block + to_next * LANES)};
        tile.ahead_step = pieces(sizeof(words), tiles);
        for (count row = 0; row < rows; row += all.height) {
            tile.rows = smaller(all.height, rows - row);
            tile.left = all.tiles + start * all.rows + (first_row + row) * depth;
            tile.sums = sums + (panel * rows + row) * PANEL;
            multiply_tile(tile, true);
            tile.ahead += depth * tile.ahead_step;
        }
    }
}

// output [rows, width] = input [rows, depth] times the weights, plus `bias` if there is one. `scratch` is like input.
void multiply(float *output, const float *input, count input_stride, const uint32_t *weights, const float *bias,
              float *scratch, count rows, count depth, count width) {
    Operands all = {scratch, weights, rows, depth, tile_height(rows)};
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
                        count column = (first_panel + panel) * PANEL;
                        const float *from = sums + (panel * own_rows + row) * PANEL;
                        float *to = output + (first_row + row) * width + column;
                        for (count i = 0; i < smaller(PANEL, width - column); i++)
                            to[i] = bias ? from[i] + bias[column + i] : from[i];
                    }
                }
            }
        }
    }
}
