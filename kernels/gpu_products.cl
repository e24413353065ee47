// The pieces of the GPU's matmul that do not depend on its tile.
//
// A line is a row of `a` or a column of `b`. Both are read in squares of four lines by four terms.

// One of the two matrices that are multiplied.
typedef struct {
  Matrix matrix;
  int along;  // whether its runs lie along the terms; otherwise they lie across the lines
  int lines;  // of a tile
  int pitch;  // in local memory, counted in runs: from line to line if `along`, otherwise from square to square
} Factor;

typedef real4 Square[4];  // for each term, the four lines

INLINE void square_of(const real4 *runs, bool along, Square square) {
  REPEAT(k, 4) {
    const real4 turned = (real4)(lane_of(runs[0], k), lane_of(runs[1], k), lane_of(runs[2], k), lane_of(runs[3], k));
    square[k] = along ? turned : runs[k];
  }
}

// Straight from global memory. Only the first `lines` lines are wanted.
INLINE void fetch_square(constant Factor *f, global real *base, global const int *tables, int line, int lines, int term,
                         Square square) {
  real4 runs[4];
  REPEAT(i, 4) {
    const int row = (f->along ? line : term) + i, column = f->along ? term : line;
    runs[i] = !f->along || i < lines ? read_run(&f->matrix, base, tables, row, column) : (real4)0;
  }
  square_of(runs, f->along, square);
}

// NVIDIA's assembler would put later fetches off until earlier ones are used, to save registers that are to spare.
#if NVIDIA
#define finish_fetching() __asm__ volatile("bar.warp.sync -1;" : : : "memory")
#else
#define finish_fetching()
#endif

// Zeroes a fetched square's terms past the end of the sum.
INLINE void trim_square(constant Factor *f, int term, Square square) {
  constant Axis *terms = f->along ? &f->matrix.columns : &f->matrix.rows;
  if (terms->ragged) REPEAT(k, 4) square[k] = term + (terms->count % 4 ? k : 0) < terms->count ? square[k] : (real4)0;
}

// Where local memory keeps run `i` of a square. Neighbouring squares' runs are neighbours, so they use different banks.
INLINE int staged_at(constant Factor *f, int line_square, int term_square, int i) {
  const int place = i * (f->lines / 4) + line_square;
  return f->along ? place * f->pitch + term_square : term_square * f->pitch + place;
}

// Starts to copy one run of a tile, which has `depth` terms. Runs are numbered as they lie in global memory.
INLINE void stage_run(constant Factor *f, global real *base, global const int *tables, bool wanted, int first_line,
                      int first_term, int depth, uint run, local real4 *tile) {
  const uint width = (f->along ? depth : f->lines) / 4;
  const int row = run / width, square = run % width, upper = run / width / 4, lower = run / width % 4;
  wanted = wanted && run < f->lines * depth / 4;
  if (f->along)
    copy_run(&f->matrix, base, tables, wanted, first_line + row, 4 * square, 0, first_term,
             tile + staged_at(f, upper, square, lower));
  else
    copy_run(&f->matrix, base, tables, wanted, row, first_line + 4 * square, first_term, 0,
             tile + staged_at(f, square, upper, lower));
}

// Counts from an item's first square, so that each read is at a constant distance from one address.
INLINE void staged_square(constant Factor *f, local const real4 *first, int line_squares, int term_squares,
                          Square square) {
  real4 runs[4];
  REPEAT(i, 4) runs[i] = first[staged_at(f, line_squares, term_squares, i)];
  square_of(runs, f->along, square);
}

INLINE void round_square(Square square) {
#if !DOUBLE
  REPEAT(k, 4) square[k] = rounded_run(square[k]);
#endif
}

#if TENSOR_CORES
INLINE uint pair_of(Square square, int line, int term) {
  return bf16_pair(lane_of(square[term], line), lane_of(square[term + 1], line));
}

// A warp of 32 items multiplies 16 rows by 8 columns over 16 terms. Each item brings four terms of rows `row` and
// `row` + 1 and of one column, and gets two sums for each of those rows. `sums` points to the first of these, and
// the others are 4, 8 and 12 places on.
INLINE void multiply_in_warp(Square a, int row, Square b, int column, real *sums) {
  __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
               "{%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[4]), "+f"(sums[8]), "+f"(sums[12])
               : "r"(pair_of(a, row, 0)), "r"(pair_of(a, row + 1, 0)), "r"(pair_of(a, row, 2)),
                 "r"(pair_of(a, row + 1, 2)), "r"(pair_of(b, column, 0)), "r"(pair_of(b, column, 2)));
}
#endif

// What becomes of a matmul's sums.
typedef struct {
  int how, activation;
  Matrix out, start, side;  // `side` takes the slopes, or has the optimizer's factors
  offset state_spacing;     // a weight's state follows it at these intervals
  Blocks copy;              // of `out`
} Epilogue;

#define MATMUL_OFFSETS offset out_at, offset a_at, offset b_at, offset start_at, offset side_at, offset copy_at
#define PLACE_EPILOGUE                                                       \
  global real *start = at_step(&EPILOGUE->start, arena + start_at, step);    \
  global real *side = at_step(&EPILOGUE->side, arena + side_at, step);       \
  global real *copy = copy_at_step(&EPILOGUE->copy, scratch + copy_at, step); \
  real factors[FACTORS];                                                     \
  REPEAT(i, FACTORS) factors[i] = FINISH == OPTIMIZE ? side[i] : 0

#if NVIDIA
// Calls the cache lines that `hold` will read.
INLINE void call_to_cache(constant Epilogue *e, global real *out, int row, int column) {
  if (inside(&e->out, row, column, 0)) REPEAT(i, e->how == OPTIMIZE ? 1 + STATES : 1)
    __asm__ volatile("prefetch.global.L2 [%0];" : : "l"(entry(&e->out, out + i * e->state_spacing, 0, row, column)));
}
#endif

// All that the epilogue reads for one run: the output and its state, then the start.
// Reading comes first for several runs, so that their waits overlap.
typedef real4 Held[2 + STATES];

// It is zeroed where it is not `owned`, because a register that may be unset stays reserved throughout the kernel.
INLINE void hold(constant Epilogue *e, global real *out, global real *start, bool owned, int row, int column,
                 Held held) {
  owned = owned && inside(&e->out, row, column, 0);
  REPEAT(i, 1 + STATES) {
    const bool wanted = e->how == OPTIMIZE || (e->how == SCALE && i == 0);
    held[i] = wanted && owned ? read_run(&e->out, out + i * e->state_spacing, 0, row, column) : (real4)0;
  }
  held[1 + STATES] = e->start.slots && owned ? read_run(&e->start, start, 0, row, column) : (real4)0;
}

INLINE void finish_run(constant Epilogue *e, global real *out, global real *side, global real *copy,
                       const real *factors, Held held, real4 sums, int row, int column) {
  real results[1 + STATES][4], slopes[4];
  if (e->start.slots) sums += held[1 + STATES];
  REPEAT(lane, 4) {
    const real sum = lane_of(sums, lane);
    real stored[1 + STATES];
    REPEAT(i, 1 + STATES) stored[i] = lane_of(held[i], lane);
    if (e->how == OPTIMIZE) optimize(sum, stored, factors);
    else if (e->how == SCALE) stored[0] *= sum;
    else if (e->how == STORE) stored[0] = sum;
    else activate(e->activation, sum, stored, slopes + lane);
    REPEAT(i, 1 + STATES) results[i][lane] = stored[i];
  }
  REPEAT(i, 1 + STATES)
    if (i == 0 || e->how == OPTIMIZE) write_run(&e->out, out + i * e->state_spacing, 0, row, column, results[i]);
  if (e->how == ACTIVATE_WITH_SLOPE) write_run(&e->side, side, 0, row, column, slopes);
  const real4 made = (real4)(results[0][0], results[0][1], results[0][2], results[0][3]);
  if (e->copy.slots) write_copy(&e->out, &e->copy, copy, row, column, made);
}
