// One tile of a matmul. The host repeats this file for each routine, and defines the fields of its Tile
// (see gpu_tiles.py) and its matrices first.
//
// A tile has DOWN x ACROSS places, each of ITEM_ROWS x ITEM_COLUMNS sums that one item keeps in its registers.
// A place's terms are shared among SLICES items, whose sums are added at the end, in order. An item takes its terms
// in TURNS turns, of STEPS squares each. With several PARTS, a job has only a part of the terms, and leaves its sums
// in `scratch` for a later routine to add up.

#define PLACES (DOWN * ACROSS)
#define TILE_ROWS (DOWN * ITEM_ROWS)
#define TILE_COLUMNS (ACROSS * ITEM_COLUMNS)
#define A_SQUARES CEILING(ITEM_ROWS, 4)
#define B_SQUARES (ITEM_COLUMNS / 4)
#define RUNS (ITEM_ROWS * B_SQUARES)
// An item's squares are spread over the tile, so that neighbouring items touch neighbouring memory.
#define A_SQUARE(i) ((i) * DOWN + y)
#define B_SQUARE(j) (METHOD == TENSOR ? x / 4 * 8 + (j) * 4 + x % 4 : (j) * ACROSS + x)
#define RUN_ROW(run) (top + A_SQUARE((run) / B_SQUARES / 4) * LESSER(ITEM_ROWS, 4) + (run) / B_SQUARES % 4)
#define RUN_COLUMN(run) (left + B_SQUARE((run) % B_SQUARES) * 4)
#define SUMS_OF(run) (real4)(sums[4 * (run)], sums[4 * (run) + 1], sums[4 * (run) + 2], sums[4 * (run) + 3])
#define ADD_PRODUCTS(a_squares, b_squares)                          \
  if (ROUNDED) REPEAT(i, A_SQUARES) round_square(a_squares[i]);     \
  if (ROUNDED) REPEAT(j, B_SQUARES) round_square(b_squares[j]);     \
  REPEAT(k, 4) REPEAT(r, ITEM_ROWS) REPEAT(c, ITEM_COLUMNS)         \
    sums[r * ITEM_COLUMNS + c] =                                    \
        fma(lane_of(a_squares[r / 4][k], r % 4), lane_of(b_squares[c / 4][k], c % 4), sums[r * ITEM_COLUMNS + c])

constant Factor JOIN(NAME, _a) = {A_MATRIX, A_ALONG, TILE_ROWS, A_PITCH};
constant Factor JOIN(NAME, _b) = {B_MATRIX, B_ALONG, TILE_COLUMNS, B_PITCH};
constant Epilogue JOIN(NAME, _epilogue) = ENDING;
#define A (&JOIN(NAME, _a))
#define B (&JOIN(NAME, _b))
#define EPILOGUE (&JOIN(NAME, _epilogue))

LINKAGE void NAME(ROUTINE_PARAMETERS, MATMUL_OFFSETS) {
  const uint item = (this_item() + GROUP - FIRST_ITEM) % GROUP, place = item % PLACES;
  const int slice = item / PLACES;
  const bool works = PLACES * SLICES == GROUP || slice < SLICES;
  // Spare items of a warp repeat the last slice's products, so that the warp stays together.
  const bool multiplies = item < CEILING(PLACES * SLICES, WARP) * WARP;
  const int own_slice = min(slice, SLICES - 1);
#if METHOD == TENSOR  // a warp is 8 items down and 4 across
  const int x = place / WARP % (ACROSS / 4) * 4 + place % 4, y = place / WARP / (ACROSS / 4) * 8 + place / 4 % 8;
#elif DOWN % 2 == 0  // local memory is twice as fast when pairs of items read the same run
  const int x = place / 2 % ACROSS, y = place / 2 / ACROSS * 2 + place % 2;
#else
  const int x = place % ACROSS, y = place / ACROSS;
#endif
  const int top = job % TILES_DOWN * TILE_ROWS, left = job / TILES_DOWN % TILES_ACROSS * TILE_COLUMNS;
  const int part = PARTS > 1 ? job / (TILES_DOWN * TILES_ACROSS) : 0;
  const int first_term = part * TURNS * DEPTH;

  global real *a = at_step(&A->matrix, (METHOD == ADD_PARTS ? scratch : arena) + a_at, step);
  global real *b = at_step(&B->matrix, arena + b_at, step);
  global real *out = at_step(&EPILOGUE->out, (PARTS > 1 ? scratch + (offset)part * PART_SIZE : arena) + out_at, step);
  PLACE_EPILOGUE;

  // The runs of a place are finished in passes, and its slices share those of each pass.
  // What a pass needs from memory is read a pass ahead.
#define FOR_OWN_RUNS REPEAT(n, CEILING(PASS_RUNS, SLICES))
#define OWN ((SLICES > 1 ? slice : 0) + n * SLICES)
#define IS_OWN (works && OWN < PASS_RUNS)
#define AT_OWN(pass) RUN_ROW((pass) * PASS_RUNS + OWN), RUN_COLUMN((pass) * PASS_RUNS + OWN)
  Held held[2][CEILING(PASS_RUNS, SLICES)];
  FOR_OWN_RUNS hold(EPILOGUE, out, start, IS_OWN, AT_OWN(0), held[0][n]);

  real sums[ITEM_ROWS * ITEM_COLUMNS];
  REPEAT(i, ITEM_ROWS * ITEM_COLUMNS) sums[i] = 0;
  THE_SUM;  // the host puts one of the gpu_sum files here

  REPEAT(pass, RUNS / PASS_RUNS) {
    if (pass + 1 < RUNS / PASS_RUNS)
      FOR_OWN_RUNS hold(EPILOGUE, out, start, IS_OWN, AT_OWN(pass + 1), held[(pass + 1) % 2][n]);
#if SLICES == 1
    FOR_OWN_RUNS if (works)
      finish_run(EPILOGUE, out, side, copy, factors, held[pass % 2][n], SUMS_OF(pass * PASS_RUNS + n), AT_OWN(pass));
#else
    if (works) REPEAT(i, PASS_RUNS) (room + item)[i * PLACES * SLICES] = SUMS_OF(pass * PASS_RUNS + i);
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_OWN_RUNS if (IS_OWN) {
      local const real4 *slices = room + OWN * PLACES * SLICES + place;
      real4 total = slices[0];
      REPEAT(other, SLICES - 1) total += slices[(other + 1) * PLACES];
      finish_run(EPILOGUE, out, side, copy, factors, held[pass % 2][n], total, AT_OWN(pass));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
  }
}
