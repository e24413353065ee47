// The CPU's dense matmul, one panel at a time. The host defines PANELS, which lists the panels' functions.

// One sample against whole rows of weights. Fetching them takes the time, so it skips those that meet a zero.
#define TERMS 8
static void lone_row(const Product *p, int columns) {
  global const real *a = p->a + p->a_rows[0];
  global real *out = p->out;
  ROLLED for (int c = 0; c < columns; c += WIDTH) store(out + c, p->start ? load(p->start + c) : (vec)0);
  for (int k = 0; k < p->depth;) {
    real x[TERMS];
    global const real *b[TERMS];
    int count = 0;
    ROLLED for (; k < p->depth && count < TERMS; k++) {
      x[count] = a[p->a_depths[k]], b[count] = p->b + k * p->b_stride;
      count += x[count] != 0;
    }
    ROLLED for (; count < TERMS; count++) x[count] = 0, b[count] = p->b;
    ROLLED for (int c = 0; c < columns; c += WIDTH) {
      vec sum = load(out + c);
      UNROLL for (int i = 0; i < TERMS; i++) sum = multiply_add((vec)x[i], load(b[i] + c), sum);
      store(out + c, sum);
    }
  }
  ROLLED for (int c = 0; c < columns; c += WIDTH) finish(p->finish, p->activation, load(out + c), out + c, p->side + c);
}

#define PANEL_KEY(vectors, gradient, paired) (4 * (vectors) + 2 * (gradient) + (paired))
#define PANEL_CASE(name, ...) case PANEL_KEY(__VA_ARGS__): name(&p, op->rows); break;

static void matmul(const Memory *memory, RECORD(Matmul) op, int step) {
  Product p;
  describe(&p, memory, op, step);
  switch (PANEL_KEY((op->columns + WIDTH - 1) / WIDTH, op->ending.finish == OPTIMIZE, op->paired)) {
    PANELS(PANEL_CASE)
    default: lone_row(&p, op->columns);
  }
}
