// The work on single numbers and rows that the CPU and GPU kernels share.
//
// Ahead of this file the host declares a struct for each kind of record (see records.py) and the run's formulas:
// activate(), output_logit(), output_merit(), loss_term(), rule_signal() and optimize().

// A pointer to a record. A CPU reads them from a table, and a GPU has them compiled in.
#if WIDTH == 1
#define RECORD(Kind) const Kind *
#else
#define RECORD(Kind) global const Kind *
#endif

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

#define MEMORY_PARAMETERS                                                                            \
  global real *arena, global const int *tables, global const uchar *inputs, global const real *targets, \
      global const int *order
#define MEMORY                                                                                        \
  arena, tables, inputs, targets, order, launch.first_position, launch.samples, launch.end_position, \
      launch.batch, launch.byte_inputs

INLINE global real *locate(const Memory *memory, Operand operand, int step) {
  const uint slot = operand.slots == 1 ? 0 : (uint)step % (uint)operand.slots;
  return memory->arena + operand.offset + slot * operand.slot_size;
}

INLINE global real *row_of(const Memory *memory, Operand operand, int step, long row) {
  return locate(memory, operand, step) + row * operand.stride;
}

INLINE long sample_at(const Memory *memory, long position) {
  return memory->order[min(position, (long)memory->end_position - 1) - memory->first_position];
}

// The weight of a sample's loss in its batch's mean: zero past the last sample.
INLINE real share_of_mean(const Memory *memory, int step, long position) {
  const long left = memory->samples - (long)step * memory->batch;
  return position < memory->samples ? 1 / (real)min((long)memory->batch, left) : 0;
}

// Where a row of outputs has its target, and the weight of its loss. A sample has `op->positions` rows.
INLINE long target_of(const Memory *memory, RECORD(Score) op, int step, uint row, real *share) {
  const uint positions = op->positions, sample = positions == 1 ? row : row / positions;
  const long position = (long)step * memory->batch + sample;
  *share = sample < memory->batch ? share_of_mean(memory, step, position) : 0;  // the last replica may have spare rows
  if (positions == 1) return sample_at(memory, position);
  *share /= positions;
  return sample_at(memory, position) * positions + row - sample * positions;
}

INLINE real input_at(const Memory *memory, long index) {
  return memory->byte_inputs ? (real)memory->inputs[index] : ((global const real *)memory->inputs)[index];
}

// From an output's sum: what the softmax takes, its slope, and what the best output has most of.
INLINE vec logit_of(vec z) {
  vec value, slope;
  output_logit(z, &value, &slope);
  return value;
}

INLINE vec logit_slope(vec z) {
  vec value, slope;
  output_logit(z, &value, &slope);
  return slope;
}

INLINE vec merit_of(vec z) {
  vec value;
  output_merit(z, &value);
  return value;
}

// A record holds a real number as its bits.
#if DOUBLE
#define as_real(bits) as_double(bits)
#else
#define as_real(bits) as_float((int)(bits))
#endif

// A target with label smoothing.
INLINE vec smoothed(RECORD(Score) op, vec y) { return multiply_add(y, (vec)as_real(op->kept), (vec)as_real(op->spread)); }

// Multiplies by 0 or 1 / (1 - share). The draw depends only on the step's key, the row and the unit.
INLINE void drop(const Memory *memory, RECORD(Dropout) op, int step, int row, int column) {
  union { VECTOR(uint) all; uint lane[WIDTH]; } hash;
  const uint key = (uint)*locate(memory, op->key, step) + (uint)(op->first_row + row) * 0x9E3779B1u;
  UNROLL for (int i = 0; i < WIDTH; i++) hash.lane[i] = key + (uint)(op->first_unit + column + i) * 0x85EBCA77u;
  hash.all = (hash.all ^ hash.all >> 16) * 0x7FEB352Du;
  hash.all = (hash.all ^ hash.all >> 15) * 0x846CA68Bu;
  const real dropped = op->dropped;
  const vec factor =
      JOIN(convert_, VECTOR(REAL))(hash.all >> 8) < dropped ? (vec)0 : (vec)(0x1p24f / (0x1p24f - dropped));
  global real *out = row_of(memory, op->out, step, row) + column;
  global real *slope = row_of(memory, op->slopes, step, row) + column;
  store(out, load(out) * factor);
  store(slope, load(slope) * factor);
}
