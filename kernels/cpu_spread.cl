// The gradient by the input of a convolution that is followed by max pooling.
//
// Each place of the window won for only a few neurons. Their weights, times their δ, are added to the pixels that the
// window covered there. A row of the kernel is one run of vectors in the padded image, and is done for many places
// in turn, so that its weights stay in the L1 cache.

#if IMAGES
#define PLACES 256
#define NEURONS 64  // one bit of a mask each
#define LONGEST_RUN 10

typedef struct {
  ulong winners;      // the neurons that have a δ here
  int delta, corner;  // the offsets of its cell's δ, and of the window in the image
} Place;

INLINE void spread_run(const int vectors, const Place *places, int count, global const real *delta,
                       global const real *weights, long stride, global real *image) {
#define FOR_RUN UNROLL for (int v = 0; v < LONGEST_RUN; v++) if (v < vectors)
  ROLLED for (const Place *place = places; place < places + count; place++) {
    global real *run = image + place->corner;
    vec sums[LONGEST_RUN];
    FOR_RUN sums[v] = load(run + v * WIDTH);
    ROLLED for (ulong mask = place->winners; mask; mask &= mask - 1) {
      const long neuron = lowest_bit(mask);
      const vec change = (vec)delta[place->delta + neuron];
      FOR_RUN sums[v] = multiply_add(change, load(weights + neuron * stride + v * WIDTH), sums[v]);
    }
    FOR_RUN store(run + v * WIDTH, sums[v]);
  }
}

APART void spread_places(RECORD(SpreadWinners) op, const Place *places, int count, global const real *delta,
                         global const real *weights, global real *image) {
  const int length = op->kernel_width * op->room.stride, vectors = length / WIDTH;
#define SPREAD_IN_RUNS_OF(size)                                                                      \
  ROLLED for (int at = 0; at < length; at += size * WIDTH)                                           \
    spread_run(size, places, count, delta, weights + y * length + at, op->weights.stride, row + at)
  ROLLED for (int y = 0; y < op->kernel_height; y++) {
    global real *row = image + y * op->picture.frame_width * op->room.stride;
    if (vectors % LONGEST_RUN == 0) SPREAD_IN_RUNS_OF(LONGEST_RUN);
    else if (vectors % 6 == 0) SPREAD_IN_RUNS_OF(6);
    else if (vectors % 5 == 0) SPREAD_IN_RUNS_OF(5);
    else if (vectors % 3 == 0) SPREAD_IN_RUNS_OF(3);
    else SPREAD_IN_RUNS_OF(1);
  }
}

// One image, for up to NEURONS neurons. The picture's frame is the padded image, in which its step is the stride.
INLINE void spread_image(RECORD(SpreadWinners) op, int neurons, global const real *delta, global const real *winners,
                         global const real *weights, global real *image) {
  const Picture p = op->picture;
  Place places[PLACES];
  int count = 0;
  ROLLED for (int y = 0; y < p.cells_down * p.cell_height; y++)
    ROLLED for (int x = 0; x < p.cells_across * p.cell_width; x++) {
      const int cell = y / (int)p.cell_height * p.cells_across + x / (int)p.cell_width;
      ulong mask = 0;
      ROLLED for (int n = 0; n < neurons; n += WIDTH) {
        const vec winner = load(winners + cell * op->winners.stride + n);
        const vec own = winner == (real)(y * p.width + x) ? load(delta + cell * op->delta.stride + n) : (vec)0;
        mask |= non_zero_lanes(own) << n;
      }
      mask &= ~0UL >> (NEURONS - neurons);
      places[count] = (Place){mask, cell * op->delta.stride, framed(p, 0, y, x) * op->room.stride};
      if (mask && ++count == PLACES) spread_places(op, places, count, delta, weights, image), count = 0;
    }
  spread_places(op, places, count, delta, weights, image);
}

static void spread_winners(const Memory *memory, RECORD(SpreadWinners) op, int step) {
  const Picture p = op->picture;
  const long cells = p.cells_down * p.cells_across, pixels = p.frame_height * p.frame_width, stride = op->room.stride;
  const long height = p.frame_height - 2 * op->top, width = p.frame_width - 2 * op->left;
  global real *image = locate(memory, op->room, step);  // the first image's room serves them all, and stays in cache
  ROLLED for (long number = 0; number < op->images; number++) {
    ROLLED for (long i = 0; i < pixels * stride; i += WIDTH) store(image + i, (vec)0);
    ROLLED for (int first = 0; first < op->neurons; first += NEURONS)
      spread_image(op, min((int)op->neurons - first, NEURONS), row_of(memory, op->delta, step, number * cells) + first,
                   row_of(memory, op->winners, step, number * cells) + first, row_of(memory, op->weights, step, first),
                   image);
    global real *out = row_of(memory, op->out, step, number * height * width);
    ROLLED for (long y = 0; y < height; y++)
      ROLLED for (long x = 0; x < width; x++, out += op->out.stride)
        ROLLED for (long c = 0; c < stride; c += WIDTH)
          store(out + c, load(image + ((op->top + y) * p.frame_width + op->left + x) * stride + c));
  }
}
#endif
