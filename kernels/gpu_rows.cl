// Several operations on the same rows, fused. The host repeats this file for each routine, and lists its STEPS with
// the four macros below (see gpu_rows.py).
//
// A job is JOB_SIZE rows. LANES items share a row, each with RUNS_EACH runs of it, and take AT_ONCE rows together.
// A value with one number for each row has it in every entry, and the compiler keeps just one.

#define FOR_ROWS REPEAT(n, AT_ONCE)
#define FOR_RUNS REPEAT(run, RUNS_EACH)
#define ROW (top + n * (GROUP / LANES) + item / LANES)
#define COLUMN ((run * LANES + item % LANES) * 4)
#define IN_JOB (ROW < end && COLUMN < COLUMNS)
#define PLACE(number) JOIN(NAME, _m) + number, at_step(JOIN(NAME, _m) + number, arena + at_##number, step), tables

#define READ(value, number)                                                                \
  real value[AT_ONCE][RUNS_EACH][4];                                                            \
  FOR_ROWS FOR_RUNS {                                                                      \
    const bool repeats = !JOIN(NAME, _m)[number].columns.steps[0];                         \
    const bool wanted = repeats ? ROW < end : IN_JOB;                                      \
    const real4 found = wanted ? read_run(PLACE(number), ROW, repeats ? 0 : COLUMN) : (real4)0; \
    REPEAT(i, 4) value[n][run][i] = lane_of(found, i);                                     \
  }

#define APPLY(value, function, a, b, c) \
  real value[AT_ONCE][RUNS_EACH][4];         \
  FOR_ROWS FOR_RUNS REPEAT(i, 4) value[n][run][i] = apply_function(function, a[n][run][i], b[n][run][i], c[n][run][i]);

#define TOTAL(value, adds, terms)                                                                        \
  real value[AT_ONCE][RUNS_EACH][4];                                                                          \
  FOR_ROWS {                                                                                             \
    real total = adds ? 0 : -INFINITY;                                                                   \
    FOR_RUNS REPEAT(i, 4) total = COLUMN + i < COLUMNS ? reduced(adds, total, terms[n][run][i]) : total; \
    total = across_lanes(adds, total, LANES, room);                                                      \
    FOR_RUNS REPEAT(i, 4) value[n][run][i] = total;                                                      \
  }

#define WRITE(value, number) FOR_ROWS FOR_RUNS if (IN_JOB) write_run(PLACE(number), ROW, COLUMN, value[n][run]);

constant Matrix JOIN(NAME, _m)[] = MATRICES;

LINKAGE void NAME(ROUTINE_PARAMETERS, OFFSETS) {
  const int item = this_item(), end = min((int)(job + 1) * JOB_SIZE, ROWS);
  ROLLED for (int turn = 0; turn < CEILING(JOB_SIZE, AT_ONCE * GROUP / LANES); turn++) {
    const int top = job * JOB_SIZE + turn * AT_ONCE * GROUP / LANES;
    STEPS
  }
}
#undef FOR_ROWS
#undef FOR_RUNS
