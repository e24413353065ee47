// The sum in gpu_matmul.cl, where `a` holds the DEPTH parts of a split sum, one after another.

if (works) REPEAT(s, STEPS) {
  global real *partial = a + (offset)(s * SLICES + slice) * PART_SIZE;
  if (s * SLICES + slice < DEPTH) REPEAT(run, RUNS) {
    const real4 terms = read_run(&A->matrix, partial, tables, RUN_ROW(run), RUN_COLUMN(run));
    REPEAT(i, 4) sums[4 * run + i] += lane_of(terms, i);
  }
}
