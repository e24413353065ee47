// The work on single numbers and rows that the CPU and GPU kernels share.
//
// Ahead of this file the host declares `Op` (see records.py) and the run's formulas:
// activate(), loss_term() and optimize().

// What a launch works on.
typedef struct {
  global real *arena;
  global const int *tables;    // offsets of the rows and columns of each left-hand matrix
  global const uchar *inputs;  // one row a sample, of bytes or reals
  global const real *targets;
  global const int *order;     // which sample comes at each position of the pass
  int samples, batch, byte_inputs;
} Memory;

#define MEMORY_PARAMETERS                                                                      \
  global real *arena, global const int *tables, global const Op *ops, global const uchar *inputs, \
      global const real *targets, global const int *order
#define MEMORY {arena, tables, inputs, targets, order, launch.samples, launch.batch, launch.byte_inputs}

// A GPU launch is one operation on one step.
#define OPEN_LAUNCH                           \
  const Memory memory = MEMORY;               \
  global const Op *op = ops + launch.first_op; \
  const int step = launch.first_step

INLINE global real *locate(const Memory *memory, Operand operand, int step) {
  const uint slot = operand.slots == 1 ? 0 : (uint)step % (uint)operand.slots;
  return memory->arena + operand.offset + slot * operand.slot_size;
}

// The epilogue of the forward and feedback matmuls. `side` is where the layer keeps f'(a).
INLINE void finish(int how, int activation, vec sum, global real *out, global real *side) {
  if (how == SCALE) {
    sum *= load(side);
  } else if (how != STORE) {
    vec slope;
    activate(activation, sum, &sum, &slope);
    if (how == ACTIVATE_WITH_SLOPE) store(side, slope);
  }
  store(out, sum);
}

// The epilogue of the gradient matmul. A weight's state follows it at intervals of `spacing`.
INLINE void step_weights(vec gradient, global real *weight, long spacing, const real *factors) {
  vec stored[1 + STATES];
  UNROLL for (int i = 0; i <= STATES; i++) stored[i] = load(weight + i * spacing);
  optimize(gradient, stored, factors);
  UNROLL for (int i = 0; i <= STATES; i++) store(weight + i * spacing, stored[i]);
}

INLINE long sample_at(const Memory *memory, long position) {
  return memory->order[min(position, (long)memory->samples - 1)];
}

INLINE real input_at(const Memory *memory, long index) {
  return memory->byte_inputs ? (real)memory->inputs[index] : ((global const real *)memory->inputs)[index];
}

#define COMBINED(how, out, source) (how == COPY ? (source) : how == ADD ? (out) + (source) : (out) * (source))

#if WIDTH == 1
#define LANES ((vec)0)
#define across(join, v) (v)
#else
constant real lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define LANES VECTOR(vload)(0, lane_numbers)
#define across2(join, v) join((v).lo, (v).hi)
#define across4(join, v) across2(join, across2(join, v))
#define across8(join, v) across4(join, across2(join, v))
#define across16(join, v) across8(join, across2(join, v))
#define across(join, v) VECTOR(across)(join, v)
#endif
#define plus(a, b) ((a) + (b))
#define larger(a, b) ((a) < (b) ? (b) : (a))
#define smaller(a, b) ((b) < (a) ? (b) : (a))

// Runs over a row, a vector at a time. `or_else` replaces the lanes past its end.
#define FOR_COLUMNS for (int c = 0; c < columns; c += WIDTH)
#define or_else(value, filler) (LANES + (real)c < (real)columns ? (value) : (vec)(filler))

// One sample's loss, best output and error.
INLINE void score_row(const Memory *memory, global const Op *op, int step, int row) {
  global const real *z = locate(memory, op->a, step) + row * op->a.stride;
  global real *error = locate(memory, op->out, step) + row * op->out.stride;
  global real *score = locate(memory, op->side, step) + row * op->side.stride;
  const int columns = op->columns;
  const long first = (long)step * memory->batch, position = first + op->first_row + row;
  const real label = memory->targets[sample_at(memory, position)];
  const real share = position < memory->samples ? 1 / (real)min((long)memory->batch, memory->samples - first) : 0;

  vec tops = (vec)-INFINITY, bests = (vec)columns;
  FOR_COLUMNS tops = maximum(or_else(load(z + c), -INFINITY), tops);
  const real top = across(larger, tops);
  FOR_COLUMNS bests = load(z + c) == top ? smaller(bests, LANES + (real)c) : bests;

  real total = 1, shift = 0;
  if (SOFTMAX) {
    vec totals = (vec)0;
    FOR_COLUMNS {
      const vec weight = or_else(exponential(load(z + c) - top), 0);
      store(error + c, weight);
      totals += weight;
    }
    total = across(plus, totals);
    shift = log(total);
  }

  // Through a log-softmax, the gradient g becomes g - softmax * sum(g).
  vec terms = (vec)0, slopes = (vec)0, term, slope;
#define LOSS_TERM \
  loss_term(SOFTMAX ? load(z + c) - top - shift : load(z + c), LANES + (real)c == label ? (vec)1 : (vec)0, &term, &slope)
  FOR_COLUMNS {
    LOSS_TERM;
    terms += or_else(term, 0);
    slopes += or_else(slope, 0);
  }
  const real pull = across(plus, slopes) / total;
  FOR_COLUMNS {
    LOSS_TERM;
    if (SOFTMAX) slope -= pull * load(error + c);
    store(error + c, or_else(slope * share, 0));
  }
  score[0] = across(plus, terms);
  score[1] = across(smaller, bests);
}
