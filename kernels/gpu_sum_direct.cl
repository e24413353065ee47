// The sum in gpu_matmul.cl, where few items want each number. They fetch their own: all of a turn's at once.

#define TERM(s) (first_term + turn * DEPTH + ((s) * SLICES + own_slice) * 4)
_Pragma("nounroll") for (int turn = 0; multiplies && turn < TURNS; turn++) {
  Square a_squares[STEPS][A_SQUARES], b_squares[STEPS][B_SQUARES];
  REPEAT(s, STEPS) {
    REPEAT(i, A_SQUARES)
      fetch_square(A, a, tables, top + A_SQUARE(i) * LESSER(ITEM_ROWS, 4), ITEM_ROWS, TERM(s), a_squares[s][i]);
    REPEAT(j, B_SQUARES) fetch_square(B, b, tables, left + B_SQUARE(j) * 4, 4, TERM(s), b_squares[s][j]);
  }
  finish_fetching();
  REPEAT(s, STEPS) {
    REPEAT(i, A_SQUARES) trim_square(A, TERM(s), a_squares[s][i]);
    // Zeros in `a` cancel what is read twice, but not the padding of a row, which may hold anything.
    if (B_ALONG) REPEAT(j, B_SQUARES) trim_square(B, TERM(s), b_squares[s][j]);
    ADD_PRODUCTS(a_squares[s], b_squares[s]);
  }
}
