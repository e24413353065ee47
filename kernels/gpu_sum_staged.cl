// The sum in gpu_matmul.cl, where DEPTH terms at a time pass through local memory.
// Later turns' buffers fill while this one's is multiplied.

#define BUFFER(turn) (room + (int)((uint)(turn) % BUFFERS) * (A_ROOM + B_ROOM))
#define A_COPIES CEILING(TILE_ROWS * DEPTH / 4, GROUP)
#define COPIES (A_COPIES + CEILING(TILE_COLUMNS * DEPTH / 4, GROUP))
#define START_COPY(turn, n)                                                                                          \
  if (n < A_COPIES)                                                                                                  \
    stage_run(A, a, tables, (turn) < TURNS, top, first_term + (turn) * DEPTH, DEPTH, item + n * GROUP, BUFFER(turn)); \
  else                                                                                                               \
    stage_run(B, b, tables, (turn) < TURNS, left, first_term + (turn) * DEPTH, DEPTH, item + (n - A_COPIES) * GROUP, \
              BUFFER(turn) + A_ROOM)

REPEAT(turn, BUFFERS - 1) {
  REPEAT(n, COPIES) START_COPY(turn, n);
  end_copies();
}

#if METHOD == TENSOR  // items side by side bring different terms, and items one above another different columns
#define TERM_SQUARES(s) ((s) * SLICES * 4)
const int a_first = staged_at(A, y, own_slice * 4 + x % 4, 0);
const int b_first = staged_at(B, x / 4 * 8 + y % 2 * 4 + y % 8 / 2, own_slice * 4 + x % 4, 0);
#else
#define TERM_SQUARES(s) ((s) * SLICES)
const int a_first = staged_at(A, y, own_slice, 0), b_first = staged_at(B, x, own_slice, 0);
#endif
_Pragma("nounroll") for (int turn = 0; turn < TURNS; turn++) {
  await_copies(BUFFERS - 2);
  barrier(CLK_LOCAL_MEM_FENCE);
  local const real4 *a_tile = BUFFER(turn) + a_first, *b_tile = BUFFER(turn) + A_ROOM + b_first;
  if (TURNS >= BUFFERS && !multiplies) REPEAT(n, COPIES) { START_COPY(turn + BUFFERS - 1, n); }
  if (multiplies) REPEAT(s, STEPS) {
    Square a_squares[A_SQUARES], b_squares[B_SQUARES];
    REPEAT(i, A_SQUARES) staged_square(A, a_tile, i * DOWN, TERM_SQUARES(s), a_squares[i]);
    REPEAT(j, METHOD == TENSOR ? 1 : B_SQUARES) staged_square(B, b_tile, j * ACROSS, TERM_SQUARES(s), b_squares[j]);
    // Reads of local memory queue behind copies, so a share of the copies starts only once these reads have.
    if (TURNS >= BUFFERS)
      REPEAT(n, COPIES) if (n % STEPS == s) { START_COPY(turn + BUFFERS - 1, n); }
#if METHOD == TENSOR
    REPEAT(pair, ITEM_ROWS / 2) REPEAT(c, 4)
      multiply_in_warp(a_squares[pair / 2], pair % 2 * 2, b_squares[0], c, sums + pair * 16 + c);
#else
    ADD_PRODUCTS(a_squares, b_squares);
#endif
  }
  end_copies();
}
#undef TERM_SQUARES
barrier(CLK_LOCAL_MEM_FENCE);
