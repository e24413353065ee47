// The weight gradient of a convolution that is followed by max pooling.
//
// Only a cell's winner has a δ, so a matmul would mostly add zeros. Each channel has winners of its own,
// so here a vector holds neighbouring inputs of one channel's patch. Each sum is in the order of the cells.

#define CELLS 32     // their pixels stay in the L1 cache,
#define CHANNELS 16  // while this many channels use them
#define MAX_RUNS (2 * RUN_GROUP)

typedef struct {
  int patch;  // the offset of its corner
  real delta;
} Term;

// Adds to vectors `first` onwards of each channel's sums. A line of sums matches the inputs from `starts[line]` on.
INLINE void add_terms(const int runs, int first, global const real *images, global const int *starts,
                      const Term *terms, const int *counts, int channels, global real *sums, long stride) {
#define FOR_RUNS UNROLL for (int r = 0; r < MAX_RUNS; r++) if (r < runs)
  global const real *run[MAX_RUNS];
  FOR_RUNS run[r] = images + starts[(first + r) * WIDTH / LINE] + (first + r) * WIDTH % LINE;
  sums += first * WIDTH;
  for (int c = 0; c < channels; c++, terms += CELLS, sums += stride) {
    vec totals[MAX_RUNS];
    FOR_RUNS totals[r] = load(sums + r * WIDTH);
    ROLLED for (const Term *term = terms, *end = terms + counts[c]; term < end; term++)
      FOR_RUNS totals[r] = multiply_add(load(run[r] + term->patch), (vec)term->delta, totals[r]);
    FOR_RUNS store(sums + r * WIDTH, totals[r]);
  }
}

// `delta` and `winners` have one stride and a row for each cell, and `sums` one for each channel.
static void add_winners(const Memory *memory, RECORD(AddWinners) op, int step) {
  global const real *images = locate(memory, op->images, step);
  global const int *corners = memory->tables + op->corners, *starts = memory->tables + op->starts;
  const long stride = op->delta.stride, sum_stride = op->sums.stride, vectors = op->depth / WIDTH;
  const int kept = op->image_cells, pixels = op->image_places;
  if (op->fresh)
    for (int c = 0; c < op->channels; c++)
      for (int v = 0; v < vectors; v++) store(row_of(memory, op->sums, step, c) + v * WIDTH, (vec)0);

  for (int cell = 0; cell < op->cells; cell += CELLS) {
    const int cells = min((int)op->cells - cell, CELLS);
    int first_pixel[CELLS];
    for (int i = 0, image = cell / kept, place = cell % kept; i < cells; i++) {
      first_pixel[i] = image * pixels;
      if (++place == kept) place = 0, image++;
    }
    for (int first = 0; first < op->channels; first += CHANNELS) {
      const int channels = min((int)op->channels - first, CHANNELS);
      global const real *deltas = row_of(memory, op->delta, step, cell) + first;
      global const real *winners = row_of(memory, op->winners, step, cell) + first;
      Term terms[CHANNELS * CELLS];
      int counts[CHANNELS];
      for (int i = 0; i < cells; i++) {
        prefetch_far(deltas + (CELLS + i) * stride);
        prefetch_far(winners + (CELLS + i) * stride);
      }
      for (int c = 0; c < channels; c++) {
        Term *term = terms + c * CELLS;
        ROLLED for (long i = 0, at = c; i < cells; i++, at += stride) {
          *term = (Term){corners[first_pixel[i] + (int)winners[at]], deltas[at]};
          term += deltas[at] != 0;
        }
        counts[c] = term - (terms + c * CELLS);
      }
      global real *sums = row_of(memory, op->sums, step, first);
      for (int v = 0; v < vectors; v += MAX_RUNS)
        if (v + MAX_RUNS <= vectors) add_terms(MAX_RUNS, v, images, starts, terms, counts, channels, sums, sum_stride);
        else add_terms(RUN_GROUP, v, images, starts, terms, counts, channels, sums, sum_stride);
    }
  }
}

// Turns those sums to the layout of the weights, and steps them or stores the gradient.
static void finish_winners(const Memory *memory, RECORD(FinishWinners) op, int step) {
  global const int *places = memory->tables + op->places;
  global const real *sums = locate(memory, op->sums, step);
  real factors[FACTORS];
  if (op->ending.finish == OPTIMIZE)
    for (int i = 0; i < FACTORS; i++) factors[i] = locate(memory, op->ending.side, step)[i];
  for (int c = 0; c < op->columns; c += WIDTH)
    for (int row = 0; row < op->rows; row++) {
      Lanes gradient;
      UNROLL for (int i = 0; i < WIDTH; i++)
        gradient.lane[i] = c + i < op->columns ? sums[(c + i) * op->sums.stride + places[row]] : 0;
      global real *out = row_of(memory, op->ending.out, step, row) + c;
      if (op->ending.finish == OPTIMIZE) step_weights(gradient.all, out, op->ending.state_spacing, factors);
      else store(out, gradient.all);
    }
}
