// What a CPU does to whole vectors: the matmuls' epilogues, and scoring.

#define RECORD_OF(Kind, entry) ((RECORD(Kind))(entry)->record)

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

typedef union {
  vec all;
  real lane[WIDTH];
} Lanes;

typedef union {
  bits all;
  uint lane[WIDTH];
} BitLanes;

INLINE bits non_zero(vec x) { return as_bits(JOIN(convert_, VECTOR(int))(x != 0)); }

// A bit for each lane.
INLINE ulong non_zero_lanes(vec x) {
#if NATIVE && defined(__AVX512F__) && WIDTH == 16
  return __builtin_ia32_cmpps512_mask(x, (vec)0, 4 /* unequal */, 0xffff, 4 /* no rounding */);
#elif NATIVE && defined(__AVX__) && WIDTH == 8 && !DOUBLE
  return (uint)__builtin_ia32_movmskps256(as_float8(non_zero(x)));
#else
  const BitLanes found = {non_zero(x)};
  ulong mask = 0;
  UNROLL for (int i = 0; i < WIDTH; i++) mask |= (ulong)(found.lane[i] & 1) << i;
  return mask;
#endif
}

#if NATIVE
#define lowest_bit __builtin_ctzl
#else
#define lowest_bit(mask) popcount(~(mask) & ((mask) - 1))
#endif

INLINE vec target_row(const Memory *memory, const long *samples, int columns, long column) {
  Lanes targets;
  SCALAR for (int i = 0; i < WIDTH; i++) targets.lane[i] = memory->targets[samples[i] * columns + column];
  return targets.all;
}

// The loss, best output and error of WIDTH samples, one to a lane. An output's values are `z[c * WIDTH]`.
INLINE void score_samples(const Memory *memory, RECORD(Score) op, int step, int row, global const real *z,
                          global real *error) {
  const int columns = op->columns, count = min((int)op->rows - row, WIDTH);
  const long position = (long)step * memory->batch + op->first_row + row;
  Lanes label, share, loss, best;
  long samples[WIDTH];
  SCALAR for (int i = 0; i < WIDTH; i++) {
    samples[i] = target_of(memory, op, step, op->first_row + row + i, share.lane + i);
    label.lane[i] = memory->targets[samples[i]];
    prefetch_line(memory->targets + sample_at(memory, position + i + memory->batch));
  }

#define FOR_OUTPUTS ROLLED for (long c = 0, at = 0; c < columns; c++, at += WIDTH)
  vec top = merit_of(load(z)), total = (vec)0;
  best.all = (vec)0;
  FOR_OUTPUTS {
    const vec merit = merit_of(load(z + at));
    best.all = merit > top ? (vec)(real)c : best.all;
    top = maximum(merit, top);
  }
  if (RANKS_BY_SUMS) top = logit_of(top);
  if (SOFTMAX) FOR_OUTPUTS {
    store(error + at, exponential(logit_of(load(z + at)) - top));
    total += load(error + at);
  }
  const vec shift = SOFTMAX ? log(total) : (vec)0;

  // Through a log-softmax, the gradient g becomes g - softmax * sum(g).
  vec slopes = (vec)0, y, term, slope;
  loss.all = (vec)0;
#define LOSS_TERM                                                                                          \
  y = DENSE_TARGETS ? target_row(memory, samples, columns, c) : label.all == (real)c ? (vec)1 : (vec)0; \
  loss_term(SOFTMAX ? logit_of(load(z + at)) - top - shift : load(z + at), smoothed(op, y), &term, &slope)
  FOR_OUTPUTS {
    LOSS_TERM;
    loss.all += term;
    slopes += slope;
  }
  const vec pull = slopes / total;
  FOR_OUTPUTS {
    LOSS_TERM;
    if (SOFTMAX) slope = (slope - pull * load(error + at)) * logit_slope(load(z + at));
    store(error + at, slope * share.all);
    if (op->error_width > columns) {
      rule_signal(slope, y, &slope);
      store(error + at + columns * WIDTH, slope * share.all);
    }
  }
  global real *scores = row_of(memory, op->scores, step, row);
  SCALAR for (int i = 0; i < count; i++, scores += op->scores.stride) scores[0] = loss.lane[i], scores[1] = best.lane[i];
}
