// The work on single numbers and rows that the CPU and GPU kernels share.
//
// Ahead of this file the host declares `Op` (see records.py) and the run's formulas:
// activate(), loss_term(), rule_signal() and optimize().

// What a launch works on.
typedef struct {
  global real *arena;
  global const int *tables;    // offsets of the rows and columns of each left-hand matrix
  global const uchar *inputs;  // one row a sample, of bytes or reals
  global const real *targets;
  global const int *order;     // which sample comes at each position of the pass
  int first_position, samples, end_position;  // `order` covers a stretch of a pass over `samples`
  int batch, byte_inputs;
} Memory;

#define MEMORY_PARAMETERS                                                                      \
  global real *arena, global const int *tables, global const Op *ops, global const uchar *inputs, \
      global const real *targets, global const int *order
#define MEMORY                                                                                         \
  {arena, tables, inputs, targets, order, launch.first_position, launch.samples, launch.end_position, \
   launch.batch, launch.byte_inputs}

// A GPU launch is one operation on one step.
#define OPEN_LAUNCH                           \
  const Memory memory = MEMORY;               \
  global const Op *op = ops + launch.first_op; \
  const int step = launch.first_step

INLINE global real *locate(const Memory *memory, Operand operand, int step) {
  const uint slot = operand.slots == 1 ? 0 : (uint)step % (uint)operand.slots;
  return memory->arena + operand.offset + slot * operand.slot_size;
}

INLINE global real *row_of(const Memory *memory, Operand operand, int step, long row) {
  return locate(memory, operand, step) + row * operand.stride;
}

// The epilogue of the forward and feedback matmuls. `side` is where the layer keeps f'(a).
INLINE void finish(int how, int activation, vec sum, global real *out, global real *side) {
  if (how == SCALE) {
    sum *= load(out);
  } else if (how != STORE) {
    vec slope;
    activate(activation, sum, &sum, &slope);
    if (how == ACTIVATE_WITH_SLOPE) store(side, slope);
  }
  store(out, sum);
}

// The epilogue of the gradient matmul. A weight's state follows it at intervals of `spacing`.
// Returns the new weights.
INLINE vec step_weights(vec gradient, global real *weight, long spacing, const real *factors) {
  vec stored[1 + STATES];
  UNROLL for (int i = 0; i <= STATES; i++) stored[i] = load(weight + i * spacing);
  optimize(gradient, stored, factors);
  UNROLL for (int i = 0; i <= STATES; i++) store(weight + i * spacing, stored[i]);
  return stored[0];
}

INLINE long sample_at(const Memory *memory, long position) {
  return memory->order[min(position, (long)memory->end_position - 1) - memory->first_position];
}

INLINE real input_at(const Memory *memory, long index) {
  return memory->byte_inputs ? (real)memory->inputs[index] : ((global const real *)memory->inputs)[index];
}

#define COMBINED(how, out, source) (how == COPY ? (source) : how == ADD ? (out) + (source) : (out) * (source))

// Multiplies by 0 or 1 / (1 - share). The draw depends only on the step's key, the sample and the unit.
INLINE void drop(const Memory *memory, global const Op *op, int step, int row, int column) {
  union { VECTOR(uint) all; uint lane[WIDTH]; } hash;
  const uint key = (uint)*locate(memory, op->b, step) + (uint)(op->first_row + row) * 0x9E3779B1u;
  UNROLL for (int i = 0; i < WIDTH; i++) hash.lane[i] = key + (uint)(op->first_unit + column + i) * 0x85EBCA77u;
  hash.all = (hash.all ^ hash.all >> 16) * 0x7FEB352Du;
  hash.all = (hash.all ^ hash.all >> 15) * 0x846CA68Bu;
  const real dropped = op->depth;  // of every 2^24
  const vec factor =
      JOIN(convert_, VECTOR(REAL))(hash.all >> 8) < dropped ? (vec)0 : (vec)(0x1p24f / (0x1p24f - dropped));
  global real *out = row_of(memory, op->out, step, row) + column, *slope = row_of(memory, op->side, step, row) + column;
  store(out, load(out) * factor);
  store(slope, load(slope) * factor);
}

typedef union {
  vec all;
  real lane[WIDTH];
} Lanes;

INLINE vec target_row(const Memory *memory, const long *samples, int columns, long column) {
  Lanes targets;
  for (int i = 0; i < WIDTH; i++) targets.lane[i] = memory->targets[samples[i] * columns + column];
  return targets.all;
}

// The loss, best output and error of WIDTH samples, one to a lane. An output's values are `z[c * WIDTH]`.
INLINE void score_samples(const Memory *memory, global const Op *op, int step, int row, global const real *z,
                          global real *error) {
  const int columns = op->columns, count = min((int)op->rows - row, WIDTH);
  const long first = (long)step * memory->batch, position = first + op->first_row + row;
  const real mean = 1 / (real)min((long)memory->batch, memory->samples - first);
  Lanes label, share, loss, best;
  long samples[WIDTH];
  SCALAR for (int i = 0; i < WIDTH; i++) {
    samples[i] = sample_at(memory, position + i);
    label.lane[i] = memory->targets[samples[i]];
    prefetch_line(memory->targets + sample_at(memory, position + i + memory->batch));
    share.lane[i] = position + i < memory->samples ? mean : 0;
  }

#define FOR_OUTPUTS for (long c = 0, at = 0; c < columns; c++, at += WIDTH)
  vec top = load(z), total = (vec)0;
  best.all = (vec)0;
  FOR_OUTPUTS {
    best.all = load(z + at) > top ? (vec)(real)c : best.all;
    top = maximum(load(z + at), top);
  }
  if (SOFTMAX) FOR_OUTPUTS {
    store(error + at, exponential(load(z + at) - top));
    total += load(error + at);
  }
  const vec shift = SOFTMAX ? log(total) : (vec)0;

  // Through a log-softmax, the gradient g becomes g - softmax * sum(g).
  vec slopes = (vec)0, y, term, slope;
  loss.all = (vec)0;
#define LOSS_TERM                                                                                          \
  y = DENSE_TARGETS ? target_row(memory, samples, columns, c) : label.all == (real)c ? (vec)1 : (vec)0; \
  loss_term(SOFTMAX ? load(z + at) - top - shift : load(z + at), y, &term, &slope)
  FOR_OUTPUTS {
    LOSS_TERM;
    loss.all += term;
    slopes += slope;
  }
  const vec pull = slopes / total;
  FOR_OUTPUTS {
    LOSS_TERM;
    if (SOFTMAX) slope -= pull * load(error + at);
    store(error + at, slope * share.all);
    if (op->depth > columns) {
      rule_signal(slope, y, &slope);
      store(error + at + columns * WIDTH, slope * share.all);
    }
  }
  global real *scores = row_of(memory, op->side, step, row);
  SCALAR for (int i = 0; i < count; i++, scores += op->side.stride) scores[0] = loss.lane[i], scores[1] = best.lane[i];
}
