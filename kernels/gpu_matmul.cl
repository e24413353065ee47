// The GPU's matmul. A work-group makes a TILE_ROWS x TILE_COLUMNS tile of the output, taking TILE_DEPTH
// terms at a time through local memory. Each work-item keeps ITEM_ROWS x ITEM_COLUMNS sums in registers.
//
// An item's rows and columns come in runs of four, spread across the tile, so that local memory is read
// in vectors and without bank conflicts.

typedef JOIN(REAL, 4) real4;

#define ACROSS (TILE_COLUMNS / ITEM_COLUMNS)
#define DOWN (TILE_ROWS / ITEM_ROWS)
#define ITEMS (ACROSS * DOWN)
#define A_LOADS (TILE_ROWS * TILE_DEPTH / 4 / ITEMS)  // runs of four that an item fetches for each tile
#define B_LOADS (TILE_COLUMNS * TILE_DEPTH / 4 / ITEMS)
#define REPEAT(i, count) UNROLL for (int i = 0; i < (count); i++)

// A matrix as it is stored: runs of four lie along its rows.
typedef struct {
  global const real *base;
  global const int *row_offsets, *column_offsets;  // or, when null, a plain stride
  long stride;
  int rows, columns;
} Stored;

// Four neighbours in a row, with zeros past the matrix's edge.
INLINE real4 fetch(const Stored *m, int row, int column) {
  if (row >= m->rows || column >= m->columns) return (real4)0;
  global const real *line = m->base + (m->row_offsets ? m->row_offsets[row] : row * m->stride);
  int at[4];
  REPEAT(i, 4) {
    const int inside = min(column + i, m->columns - 1);
    at[i] = m->column_offsets ? m->column_offsets[inside] : inside;
  }
  if (at[3] - at[0] == 3 && (size_t)(line + at[0]) % sizeof(real4) == 0) return *(global const real4 *)(line + at[0]);
  const int left = m->columns - column;
  return (real4)(line[at[0]], left > 1 ? line[at[1]] : 0, left > 2 ? line[at[2]] : 0, left > 3 ? line[at[3]] : 0);
}

// Local tiles are [depth][extent]. A matrix stored with the depth along its rows is turned on the way in.
INLINE real4 fetch_run(const Stored *m, bool turned, int run, int extent, int origin, int depth) {
  return turned ? fetch(m, origin + run / (TILE_DEPTH / 4), depth + run % (TILE_DEPTH / 4) * 4)
                : fetch(m, depth + run / (extent / 4), origin + run % (extent / 4) * 4);
}

INLINE void stash_run(local real4 *tile, bool turned, int run, int extent, real4 values) {
  const int pitch = extent + 4;
  if (turned) {
    local real *to = (local real *)tile + run % (TILE_DEPTH / 4) * 4 * pitch + run / (TILE_DEPTH / 4);
    to[0] = values.x, to[pitch] = values.y, to[2 * pitch] = values.z, to[3 * pitch] = values.w;
  } else {
    tile[run / (extent / 4) * (pitch / 4) + run % (extent / 4)] = values;
  }
}

INLINE void unpack(real4 values, real *to) { to[0] = values.x, to[1] = values.y, to[2] = values.z, to[3] = values.w; }

kernel __attribute__((reqd_work_group_size(ACROSS, DOWN, 1))) void matmul(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  local real4 a_tile[TILE_DEPTH * (TILE_ROWS / 4 + 1)], b_tile[TILE_DEPTH * (TILE_COLUMNS / 4 + 1)];
  const int x = get_local_id(0), y = get_local_id(1), item = y * ACROSS + x;
  const int top = get_group_id(1) * TILE_ROWS, left = get_group_id(0) * TILE_COLUMNS;
  const int rows = op->rows, columns = op->columns, depth = op->depth;
  const bool a_turned = !op->a_transposed, b_turned = op->b_transposed;
  global const int *a_rows = tables + op->a_rows, *a_depths = tables + op->a_depths;
  const Stored a = {locate(&memory, op->a, step), a_turned ? a_rows : a_depths, a_turned ? a_depths : a_rows, 0,
                    a_turned ? rows : depth, a_turned ? depth : rows};
  const Stored b = {locate(&memory, op->b, step), 0, 0, op->b.stride, b_turned ? columns : depth,
      b_turned ? depth : columns};

  real sums[ITEM_ROWS][ITEM_COLUMNS];
  REPEAT(r, ITEM_ROWS) REPEAT(c, ITEM_COLUMNS) sums[r][c] = 0;

  // The next tiles travel from global memory to registers while the present ones are multiplied.
  real4 a_next[A_LOADS], b_next[B_LOADS];
#define FETCH_TILES(k)                                                                    \
  REPEAT(i, A_LOADS) a_next[i] = fetch_run(&a, a_turned, item + i * ITEMS, TILE_ROWS, top, k); \
  REPEAT(i, B_LOADS) b_next[i] = fetch_run(&b, b_turned, item + i * ITEMS, TILE_COLUMNS, left, k)
  FETCH_TILES(0);
  for (int k = 0; k < depth; k += TILE_DEPTH) {
    REPEAT(i, A_LOADS) stash_run(a_tile, a_turned, item + i * ITEMS, TILE_ROWS, a_next[i]);
    REPEAT(i, B_LOADS) stash_run(b_tile, b_turned, item + i * ITEMS, TILE_COLUMNS, b_next[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    FETCH_TILES(k + TILE_DEPTH);
    _Pragma("unroll 2") for (int d = 0; d < TILE_DEPTH; d++) {
      real a_values[ITEM_ROWS], b_values[ITEM_COLUMNS];
      REPEAT(i, ITEM_ROWS / 4) unpack(a_tile[d * (TILE_ROWS / 4 + 1) + i * DOWN + y], a_values + 4 * i);
      REPEAT(i, ITEM_COLUMNS / 4) unpack(b_tile[d * (TILE_COLUMNS / 4 + 1) + i * ACROSS + x], b_values + 4 * i);
      REPEAT(r, ITEM_ROWS) REPEAT(c, ITEM_COLUMNS) sums[r][c] = fma(a_values[r], b_values[c], sums[r][c]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // Finished sums pass through local memory, a strip of rows at a time. Neighbouring items then touch
  // neighbouring addresses, and the epilogue is compiled once rather than for every register.
  local real4 strip[DOWN * TILE_COLUMNS / 4];
  global real *out = locate(&memory, op->out, step);
  global real *side = op->side.slots ? locate(&memory, op->side, step) : out;
  global const real *start = op->start.slots ? locate(&memory, op->start, step) : 0;
  real factors[FACTORS];
  REPEAT(i, FACTORS) factors[i] = op->finish == OPTIMIZE ? side[i] : 0;
  _Pragma("nounroll") for (int turn = 0; turn < ITEM_ROWS; turn++) {
    REPEAT(r, ITEM_ROWS) REPEAT(i, ITEM_COLUMNS / 4) if (r == turn)
      strip[y * (TILE_COLUMNS / 4) + i * ACROSS + x] = vload4(i, sums[r]);
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("nounroll") for (int i = item; i < DOWN * TILE_COLUMNS; i += ITEMS) {
      const long row = top + (turn / 4 * DOWN + i / TILE_COLUMNS) * 4 + turn % 4, column = left + i % TILE_COLUMNS;
      if (row < rows && column < columns) {
        const real sum = ((local real *)strip)[i] + (start ? start[row * op->start.stride + column] : 0);
        global real *to = out + row * op->out.stride + column;
        if (op->finish == OPTIMIZE) step_weights(sum, to, op->state_spacing, factors);
        else finish(op->finish, op->activation, sum, to, side + row * op->side.stride + column);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
