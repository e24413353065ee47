// The CPU's matmul: one panel of at most PANEL vectors of columns, in register tiles.
//
// Each output is summed in the order of k, whatever the tile, panel, thread or rank.
// Shapes are run-time values, so one compiled program serves every network.

#define MAX_ROWS 8
#if !BF16
#define add_pairs multiply_add  // never reached
#endif

typedef struct {
  global const real *a, *b, *start;
  global const real *last_a, *last_b;  // if given, one more term: a column and a row
  global real *out, *side;
  global const int *a_rows, *a_depths;  // a[row][k] is a[a_rows[row] + a_depths[k]]
  long b_stride, start_stride, out_stride, side_stride, state_spacing;
  int depth, finish, activation;
  global const char *next;  // what to prefetch: where it starts, and the bytes to advance with each k
  int next_stride;
  real factors[FACTORS];
} Product;

// `rows` and `vectors` are constants wherever these are used, so the loops unroll and the tile stays in registers.
#define FOR_ROWS UNROLL for (int r = 0; r < MAX_ROWS; r++) if (r < rows)
#define FOR_VECTORS UNROLL for (int v = 0; v < PANEL; v++) if (v < vectors)

// An empty instruction that "changes" a value. It stops the compiler from reordering the inner loop
// or multiplying its pointers, either of which runs it out of registers.
#define WORDS (WIDTH * (DOUBLE + 1))
#if NATIVE && defined(__x86_64__) && (WORDS == 4 || (WORDS == 8 && defined(__AVX__)) || defined(__AVX512F__))
#define pin_vector(v) __asm__ volatile("" : "+v"(v))
#define pin_pointer(p) __asm__("" : "+r"(p))
#else
#define pin_vector(v)
#define pin_pointer(p)
#endif

INLINE void finish_rows(const Product *p, int row, int rows, const int vectors, const vec *sums, int sums_stride,
                        const int how, const int activation) {
  const long out_stride = p->out_stride, side_stride = p->side_stride;
  global real *out = p->out + row * out_stride, *side = p->side + row * side_stride;
  _Pragma("nounroll") for (int r = 0; r < rows; r++, out += out_stride, side += side_stride) FOR_VECTORS {
    if (PANEL > 2) prefetch_far(out + 12 * out_stride + v * WIDTH);
    finish(how, activation, sums[r * sums_stride + v], out + v * WIDTH, side + v * WIDTH);
  }
}

// The common epilogues get loops of their own, with no branches inside.
INLINE void finish_tile(const Product *p, int row, int rows, const int vectors, const vec *sums, int sums_stride) {
#define FINISH(how, activation) finish_rows(p, row, rows, vectors, sums, sums_stride, how, activation)
  if (p->finish == STORE) FINISH(STORE, 0);
  else if (p->finish == SCALE) FINISH(SCALE, 0);
  else if (p->activation == FASTEST_ACTIVATION && p->finish == ACTIVATE) FINISH(ACTIVATE, FASTEST_ACTIVATION);
  else if (p->activation == FASTEST_ACTIVATION) FINISH(ACTIVATE_WITH_SLOPE, FASTEST_ACTIVATION);
  else FINISH(p->finish == ACTIVATE ? ACTIVATE : ACTIVATE_WITH_SLOPE, p->activation);
}

// A gradient tile steps a panel of weights straight from its registers. Any other leaves its sums in `spilled`.
INLINE void tile(Product *p, int row, const int rows, const int vectors, const bool gradient, const bool paired,
                 vec *spilled) {
  vec sums[MAX_ROWS][PANEL];
  global const real *a[MAX_ROWS];
  FOR_ROWS a[r] = p->a + p->a_rows[row + r];
  if (p->start) {
    global const real *start = p->start + row * p->start_stride;
    FOR_ROWS FOR_VECTORS sums[r][v] = load(start + r * p->start_stride + v * WIDTH);
  } else {
    FOR_ROWS FOR_VECTORS sums[r][v] = (vec)0;
  }

  global const real *b = p->b;
  global const char *next = p->next;
  global const int *depths = p->a_depths + p->depth;
  const long b_stride = p->b_stride, next_stride = p->next_stride, spacing = p->state_spacing;
#define PREFETCH_NEXT(bytes)                                                                                \
  UNROLL for (int i = 0; i <= (gradient ? STATES : 0); i++) prefetch_far(next + i * spacing * sizeof(real)); \
  next += bytes
  // A narrow tile is limited by its loads, so it prefetches before its loop. So does any gradient tile on AVX2.
  const bool narrow = 2 * vectors <= PANEL, early = narrow || (gradient && PANEL == 2);
  if (early && gradient) FOR_ROWS FOR_VECTORS if (narrow || !v) { PREFETCH_NEXT((narrow ? 1 : vectors) * sizeof(vec)); }
  long k = -p->depth;
  _Pragma("nounroll") do {
    const long at = depths[k];
    vec weights[PANEL];
    FOR_VECTORS weights[v] = load(b + v * WIDTH);
    FOR_ROWS {
      const vec x = (vec)a[r][at];
      FOR_VECTORS {
        sums[r][v] = paired ? add_pairs(x, weights[v], sums[r][v]) : multiply_add(x, weights[v], sums[r][v]);
        pin_vector(sums[r][v]);
      }
    }
    if (!early) {
      PREFETCH_NEXT(next_stride);
      pin_pointer(next);
    } else if (narrow && gradient) {
      prefetch_far(a[0] + at + 32);
    }
    b += b_stride;
    pin_pointer(b);
  } while (++k);
  p->next = next;
  if (SKIPS_ZEROS && p->last_a) FOR_ROWS FOR_VECTORS
    sums[r][v] = multiply_add((vec)p->last_a[row + r], load(p->last_b + v * WIDTH), sums[r][v]);

  if (gradient) {
    real factors[FACTORS];
    UNROLL for (int i = 0; i < FACTORS; i++) factors[i] = p->factors[i];
    global real *out = p->out + row * (long)(vectors * WIDTH);
    FOR_ROWS FOR_VECTORS step_weights(sums[r][v], out + (r * vectors + v) * WIDTH, spacing, factors);
  } else {
    FOR_ROWS FOR_VECTORS spilled[r * vectors + v] = sums[r][v];
  }
}

// Covers the rows with the tallest tiles that the registers hold, and the rest with tiles of 4 and 1.
INLINE void panel(Product *p, int rows, const int vectors, const bool gradient, const bool paired) {
  const int tall = MAX_ROWS * vectors <= 6 * PANEL ? MAX_ROWS : 6;
  const int bytes = tall * vectors * sizeof(vec);
  if (gradient) p->next_stride = min(64, (bytes + p->depth - 1) / p->depth);
  for (int row = 0, height; row < rows; row += height) {
    vec spilled[MAX_ROWS * PANEL];
    const int left = rows - row;
    // Each gradient tile fetches the weights and state of the one after it.
    if (gradient) p->next = (global const char *)(p->out + (row + tall) * (long)(vectors * WIDTH));
    if (left >= tall && (tall == 8 || left != 8)) tile(p, row, height = tall, vectors, gradient, paired, spilled);
    else if (left >= 4) tile(p, row, height = 4, vectors, gradient, paired, spilled);
    else tile(p, row, height = 1, vectors, gradient, paired, spilled);
    if (!gradient) finish_tile(p, row, height, vectors, spilled, vectors);
  }
}

// One sample against whole rows of weights. Fetching them takes the time, so it skips those that meet a zero.
#define TERMS 8
static void lone_row(const Product *p, int columns) {
  global const real *a = p->a + p->a_rows[0];
  global real *out = p->out;
  for (int c = 0; c < columns; c += WIDTH) store(out + c, p->start ? load(p->start + c) : (vec)0);
  for (int k = 0; k < p->depth;) {
    real x[TERMS];
    global const real *b[TERMS];
    int count = 0;
    for (; k < p->depth && count < TERMS; k++) {
      x[count] = a[p->a_depths[k]], b[count] = p->b + k * p->b_stride;
      count += x[count] != 0;
    }
    for (; count < TERMS; count++) x[count] = 0, b[count] = p->b;
    for (int c = 0; c < columns; c += WIDTH) {
      vec sum = load(out + c);
      UNROLL for (int i = 0; i < TERMS; i++) sum = multiply_add((vec)x[i], load(b[i] + c), sum);
      store(out + c, sum);
    }
  }
  for (int c = 0; c < columns; c += WIDTH) finish(p->finish, p->activation, load(out + c), out + c, p->side + c);
}

INLINE void describe(Product *p, const Memory *memory, RECORD(Matmul) op, int step) {
  p->a = locate(memory, op->a, step);
  p->a_rows = memory->tables + op->a_rows;
  p->a_depths = memory->tables + op->a_depths;
  p->b = locate(memory, op->b, step);
  p->b_stride = op->b.stride;
  p->start = op->start.slots ? locate(memory, op->start, step) : 0;
  p->start_stride = op->start.stride;
  p->last_a = op->has_last_term ? memory->arena + op->last_a : 0;
  p->last_b = memory->arena + op->last_b;
  p->out = locate(memory, op->ending.out, step);
  p->out_stride = op->ending.out.stride;
  p->side = op->ending.side.slots ? locate(memory, op->ending.side, step) : p->out;
  p->side_stride = op->ending.side.stride;
  p->state_spacing = op->ending.state_spacing;
  p->depth = op->depth;
  p->finish = op->ending.finish;
  p->activation = op->ending.activation;
  p->next = (global const char *)(memory->arena + op->next_offset);
  p->next_stride = op->next_stride;
  if (op->prefetches_a) {  // stay a tile ahead in `a`
    p->next = (global const char *)(p->a + p->a_rows[min(6, (int)op->rows - 1)] + p->a_depths[0]);
    p->next_stride = 7 * sizeof(real);
  }
  if (p->finish == OPTIMIZE)
    for (int i = 0; i < FACTORS; i++) p->factors[i] = p->side[i];
}

// A function for each width of panel, kind of matmul and precision.
#if PANEL == 4
#define WIDTHS(X, kind, paired) X(1, kind, paired) X(2, kind, paired) X(3, kind, paired) X(4, kind, paired)
#else
#define WIDTHS(X, kind, paired) X(1, kind, paired) X(2, kind, paired)
#endif
#if BF16
#define PANELS(X) WIDTHS(X, 0, 0) WIDTHS(X, 1, 0) WIDTHS(X, 0, 1) WIDTHS(X, 1, 1)
#else
#define PANELS(X) WIDTHS(X, 0, 0) WIDTHS(X, 1, 0)
#endif
#define PANEL_FUNCTION(vectors, gradient, paired) \
  APART void panel_##vectors##gradient##paired(const Memory *memory, RECORD(Matmul) op, int step) { \
    Product p; \
    describe(&p, memory, op, step); \
    panel(&p, op->rows, vectors, gradient, paired); \
  }
PANELS(PANEL_FUNCTION)

#define PANEL_KEY(vectors, gradient, paired) (4 * (vectors) + 2 * (gradient) + (paired))
#define PANEL_CASE(vectors, gradient, paired) \
  case PANEL_KEY(vectors, gradient, paired): panel_##vectors##gradient##paired(memory, op, step); break;

static void matmul(const Memory *memory, RECORD(Matmul) op, int step) {
  Product p;
  switch (PANEL_KEY((op->columns + WIDTH - 1) / WIDTH, op->ending.finish == OPTIMIZE, op->paired)) {
    PANELS(PANEL_CASE)
    default: describe(&p, memory, op, step), lone_row(&p, op->columns);
  }
}
