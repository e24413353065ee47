// The pieces of the GPU's matmul that do not depend on its tile.
//
// A line is a row of `a` or a column of `b`. Both are read in squares of four lines by four terms.

// One of the two matrices that are multiplied, and a job's share of it.
typedef struct {
  Placed matrix;
  int along;  // whether its runs lie along the terms; otherwise they lie across the lines
  int first_line, lines, first_term;
  int pitch;  // in local memory, counted in runs: from line to line if `along`, otherwise from square to square
} Factor;

typedef struct {
  real4 terms[4];  // each for the four lines
} Square;

INLINE Square square_of(const real4 *runs, bool along) {
  Square square;
  REPEAT(k, 4) {
    const real4 turned = (real4)(lane_of(runs[0], k), lane_of(runs[1], k), lane_of(runs[2], k), lane_of(runs[3], k));
    square.terms[k] = along ? turned : runs[k];
  }
  return square;
}

// Straight from global memory. Only the first `lines` lines are wanted.
INLINE Square fetch_square(Factor f, int line, int lines, int term) {
  real4 runs[4];
  line += f.first_line, term += f.first_term;
  REPEAT(i, 4) {
    if (f.along) runs[i] = i < lines ? read_run(f.matrix, line + i, term) : (real4)0;
    else runs[i] = read_run(f.matrix, term + i, line);
  }
  return square_of(runs, f.along);
}

// Where local memory keeps run `i` of a square. Neighbouring squares' runs are neighbours, so they use different banks.
INLINE int staged_at(Factor f, int line_square, int term_square, int i) {
  const int place = i * (f.lines / 4) + line_square;
  return f.along ? place * f.pitch + term_square : term_square * f.pitch + place;
}

// Starts to copy one run of the `depth` terms from `term` on. Runs are numbered as they lie in global memory.
INLINE void stage_run(Factor f, local real4 *tile, int depth, int term, uint run) {
  const uint width = (f.along ? depth : f.lines) / 4, row = run / width, square = run % width;
  term += f.first_term;
  if (run >= f.lines * depth / 4) return;
  if (f.along) copy_run(f.matrix, f.first_line + row, term + 4 * square, tile + staged_at(f, row / 4, square, row % 4));
  else copy_run(f.matrix, term + row, f.first_line + 4 * square, tile + staged_at(f, square, row / 4, row % 4));
}

INLINE Square staged_square(Factor f, local const real4 *tile, int line_square, int term_square) {
  real4 runs[4];
  REPEAT(i, 4) runs[i] = tile[staged_at(f, line_square, term_square, i)];
  return square_of(runs, f.along);
}

// To the nearest bf16 numbers, with ties to even.
INLINE Square rounded_square(Square square) {
#if !DOUBLE
  REPEAT(k, 4) {
    const uint4 exact = as_uint4(square.terms[k]);
    square.terms[k] = as_float4((exact + 0x7fff + (exact >> 16 & 1)) & 0xffff0000u);
  }
#endif
  return square;
}

#if TENSOR_CORES
INLINE uint bf16_pair(Square square, int line, int term) {
  uint pair;
  __asm__("cvt.rn.bf16x2.f32 %0, %1, %2;"
      : "=r"(pair) : "f"(lane_of(square.terms[term + 1], line)), "f"(lane_of(square.terms[term], line)));
  return pair;
}

// A warp of 32 items multiplies 16 rows by 8 columns over 16 terms. Each item brings four terms of rows `row` and
// `row` + 1 and of one column, and gets two sums for each of those rows. `sums` points to the first of these, and
// the others are 4, 8 and 12 places on.
INLINE void multiply_in_warp(Square a, int row, Square b, int column, real *sums) {
  __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
               "{%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[4]), "+f"(sums[8]), "+f"(sums[12])
               : "r"(bf16_pair(a, row, 0)), "r"(bf16_pair(a, row + 1, 0)), "r"(bf16_pair(a, row, 2)),
                 "r"(bf16_pair(a, row + 1, 2)), "r"(bf16_pair(b, column, 0)), "r"(bf16_pair(b, column, 2)));
}
#endif

// What becomes of a matmul's sums.
typedef struct {
  int how, activation;
  Placed out, start, side;  // `side` takes the slopes, or has the optimizer's factors
  offset state_spacing;     // a weight's state follows it at these intervals
  real factors[FACTORS];
} Epilogue;

// All that the epilogue reads for one run. Reading comes first for several runs, so that their waits overlap.
typedef struct {
  real4 start, stored[1 + STATES];
} Held;

INLINE Placed state_of(Epilogue e, int state) {
  e.out.base += state * e.state_spacing;
  return e.out;
}

// It is zeroed where it is not `owned`, because a register that may be unset stays reserved throughout the kernel.
INLINE Held hold(Epilogue e, bool owned, int row, int column) {
  Held held;
  held.start = owned && e.start.is.slots ? read_run(e.start, row, column) : (real4)0;
  REPEAT(i, 1 + STATES) {
    const bool wanted = e.how == OPTIMIZE || (e.how == SCALE && i == 0);
    held.stored[i] = owned && wanted ? read_run(state_of(e, i), row, column) : (real4)0;
  }
  return held;
}

INLINE void finish_run(Epilogue e, Held held, real4 sums, int row, int column) {
  real results[1 + STATES][4], slopes[4];
  REPEAT(lane, 4) {
    const real sum = e.start.is.slots ? lane_of(sums, lane) + lane_of(held.start, lane) : lane_of(sums, lane);
    real stored[1 + STATES];
    REPEAT(i, 1 + STATES) stored[i] = lane_of(held.stored[i], lane);
    if (e.how == OPTIMIZE) optimize(sum, stored, e.factors);
    else if (e.how == SCALE) stored[0] *= sum;
    else if (e.how == STORE) stored[0] = sum;
    else activate(e.activation, sum, stored, slopes + lane);
    REPEAT(i, 1 + STATES) results[i][lane] = stored[i];
  }
  REPEAT(i, 1 + STATES) if (i == 0 || e.how == OPTIMIZE) write_run(state_of(e, i), row, column, results[i]);
  if (e.how == ACTIVATE_WITH_SLOPE) write_run(e.side, row, column, slopes);
}
