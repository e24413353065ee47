// What the CPU's matmuls share: a record as pointers, and the epilogues.
//
// Each output is summed in the order of k, whatever the tile, panel, thread or rank.
// Shapes are run-time values, so one compiled program serves every network.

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

APART void describe(Product *p, const Memory *memory, RECORD(Matmul) op, int step) {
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

INLINE void finish_rows(const Product *p, int row, int rows, const int vectors, const vec *sums, int sums_stride,
                        const int how, const int activation) {
  const long out_stride = p->out_stride, side_stride = p->side_stride;
  global real *out = p->out + row * out_stride, *side = p->side + row * side_stride;
  ROLLED for (int r = 0; r < rows; r++, out += out_stride, side += side_stride, sums += sums_stride) {
    UNROLL for (int v = 0; v < PANEL; v++) if (v < vectors) {
      if (PANEL > 2) prefetch_far(out + 12 * out_stride + v * WIDTH);
      finish(how, activation, sums[v], out + v * WIDTH, side + v * WIDTH);
    }
  }
}

// The common epilogues get loops of their own, with no branches inside.
INLINE void finish_tile(const Product *p, int row, int rows, const int vectors, const vec *sums, int sums_stride) {
#define FINISH(how, activation) finish_rows(p, row, rows, vectors, sums, sums_stride, how, activation)
  if (p->finish == STORE) FINISH(STORE, 0);
  else if (p->finish == SCALE) FINISH(SCALE, 0);
  else if (ACTIVATIONS > 1 && p->activation != 0) FINISH(p->finish == ACTIVATE ? ACTIVATE : ACTIVATE_WITH_SLOPE, p->activation);
  else if (p->finish == ACTIVATE) FINISH(ACTIVATE, 0);
  else FINISH(ACTIVATE_WITH_SLOPE, 0);
}

#define FOR_ROWS UNROLL for (int r = 0; r < ROWS; r++)
#define FOR_VECTORS UNROLL for (int v = 0; v < VECTORS; v++)
