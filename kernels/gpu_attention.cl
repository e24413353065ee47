// Attention on a GPU. The host repeats this file for each routine (see gpu_attention.py).
//
// A job owns a block of one head's positions, and meets the other positions a block at a time. No scores are stored.
// PASS says what it makes:
//   0  the result. It owns queries, and meets keys and values.
//   1  the gradient by the queries, likewise. It notes each query's log-sum and mean change for the next stage.
//   2  the gradients by the keys and values, which it owns. It meets queries and the result's cotangents.
//
// LANES items share OWN_EACH owned positions. Each has OTHER_EACH of their scores, and some runs of their sums.

#define BACKWARD (PASS > 0)
#define BY_KEYS (PASS == 2)
#define OWNED (GROUP / LANES * OWN_EACH)
#define OTHERS (LANES * OTHER_EACH)
#define HEAD_RUNS CEILING(HEAD_SIZE, 4)
#define WEIGHT_PITCH (OTHERS / 4 + 1)
#define FOR_OWNED REPEAT(r, OWN_EACH)
#define FOR_OTHERS REPEAT(c, OTHER_EACH)
#define FOR_HEAD_RUNS REPEAT(n, CEILING(HEAD_RUNS, LANES))
#define OWNED_LINE (r * (GROUP / LANES) + item / LANES)
#define OTHER_LINE (c * LANES + lane)
#define HEAD_RUN (n * LANES + lane)

constant Matrix JOIN(NAME, _m)[] = MATRICES;
#define RESULT (JOIN(NAME, _m) + 0)
#define PACKED (JOIN(NAME, _m) + 1)
#define COTANGENT (JOIN(NAME, _m) + 2)

// Starts to copy some positions of a head to local memory.
#define STAGE(matrix, from, first, lines, to)                                                            \
  REPEAT(n, CEILING(lines * HEAD_RUNS, GROUP)) {                                                         \
    const int line = (n * GROUP + item) / HEAD_RUNS, run = (n * GROUP + item) % HEAD_RUNS;               \
    copy_run(matrix, from, tables, line < lines, first + line, 4 * run, 0, 0, to + line * PITCH + run); \
  }

// The dot product of each owned position with each other one.
#define DOTS(dots, owned, others)                                                      \
  FOR_OWNED FOR_OTHERS dots[r][c] = 0;                                                 \
  UNROLL_4 for (int run = 0; run < HEAD_RUNS; run++) FOR_OWNED FOR_OTHERS {            \
    const real4 x = owned[OWNED_LINE * PITCH + run], y = others[OTHER_LINE * PITCH + run]; \
    REPEAT(i, 4) dots[r][c] = fma(lane_of(x, i), lane_of(y, i), dots[r][c]);           \
  }

// Adds the other positions to each owned one's sums, by weight.
#define MIX(sums, weights, others)                                                                 \
  UNROLL_4 for (int run = 0; run < OTHERS / 4; run++) FOR_OWNED FOR_HEAD_RUNS REPEAT(i, 4)         \
    sums[r][n] = fma((real4)lane_of(weights[OWNED_LINE * WEIGHT_PITCH + run], i),                  \
                     others[(4 * run + i) * PITCH + min(HEAD_RUN, HEAD_RUNS - 1)], sums[r][n]);

#define PUT(to, values)                                                                 \
  FOR_HEAD_RUNS if (HEAD_RUN < HEAD_RUNS) {                                             \
    const real4 run = values;                                                           \
    const real lanes[] = {run.x, run.y, run.z, run.w};                                  \
    write_run(RESULT, to, tables, first_owned + OWNED_LINE, 4 * HEAD_RUN, lanes);       \
  }

LINKAGE void NAME(ROUTINE_PARAMETERS, offset out_at, offset packed_at, offset cotangent_at, offset notes_at) {
  const int item = this_item(), lane = item % LANES;
  const int head = job % HEADS, sequence = job / HEADS % SEQUENCES, block = job / HEADS / SEQUENCES;
  // The blocks that meet most positions go first.
  const int first_owned = (BY_KEYS ? block : CEILING(POSITIONS, OWNED) - 1 - block) * OWNED;
  const int first_met = CAUSAL && BY_KEYS ? first_owned : 0;
  const int end_met = CAUSAL && !BY_KEYS ? min(first_owned + OWNED, POSITIONS) : POSITIONS;
  const real scale = 1 / sqrt((real)HEAD_SIZE);
#define HEAD_IN(matrix, at) \
  (at_step(matrix, arena + at, step) + (offset)sequence * POSITIONS * matrix->rows.steps[0] + head * HEAD_SIZE)
  global real *q = HEAD_IN(PACKED, packed_at), *k = q + ALL_HEADS_SIZE, *v = k + ALL_HEADS_SIZE;
  global real *out = HEAD_IN(RESULT, out_at), *cotangent = HEAD_IN(COTANGENT, cotangent_at);
  global real *notes = scratch + notes_at + (offset)(sequence * HEADS + head) * POSITIONS * 2;

  // Scores come from the firsts, and their changes from the seconds.
  local real4 *other_firsts = room + GROUP / 4, *other_seconds = other_firsts + OTHERS * PITCH;
  local real4 *own_firsts = other_seconds + OTHERS * PITCH, *weights = own_firsts + OWNED * PITCH;
  local real4 *own_seconds = weights + OWNED * WEIGHT_PITCH, *weighted_changes = own_seconds + OWNED * PITCH;
  STAGE(PACKED, BY_KEYS ? k : q, first_owned, OWNED, own_firsts)
  if (BACKWARD) STAGE(BY_KEYS ? PACKED : COTANGENT, BY_KEYS ? v : cotangent, first_owned, OWNED, own_seconds)

  // A softmax's sums are kept relative to the largest score so far.
  real top[OWN_EACH], total[OWN_EACH], mean_change[OWN_EACH];
  real4 by_weights[OWN_EACH][CEILING(HEAD_RUNS, LANES)], by_changes[OWN_EACH][CEILING(HEAD_RUNS, LANES)];
  FOR_OWNED {
    top[r] = -FLT_MAX, total[r] = mean_change[r] = 0;
    FOR_HEAD_RUNS by_weights[r][n] = by_changes[r][n] = 0;
  }

  ROLLED for (int first = first_met; first < end_met; first += OTHERS) {
    STAGE(PACKED, BY_KEYS ? q : k, first, OTHERS, other_firsts)
    STAGE(BY_KEYS ? COTANGENT : PACKED, BY_KEYS ? cotangent : v, first, OTHERS, other_seconds)
    end_copies();
    real noted[OTHER_EACH][2];
    if (BY_KEYS) FOR_OTHERS REPEAT(i, 2) noted[c][i] = notes[2 * min(first + OTHER_LINE, POSITIONS - 1) + i];
    await_copies(0);
    barrier(CLK_LOCAL_MEM_FENCE);

    real scores[OWN_EACH][OTHER_EACH], changes[OWN_EACH][OTHER_EACH];
    DOTS(scores, own_firsts, other_firsts)
    if (BACKWARD) { DOTS(changes, own_seconds, other_seconds) }
    FOR_OWNED {
      real largest = top[r];
      FOR_OTHERS {
        const int own = first_owned + OWNED_LINE, other = first + OTHER_LINE;
        const bool is_seen = other < POSITIONS && !(CAUSAL && (BY_KEYS ? own > other : other > own));
        scores[r][c] = is_seen ? scores[r][c] * scale : -INFINITY;
        largest = maximum(largest, scores[r][c]);
      }
      if (!BY_KEYS) {
        largest = across_lanes(false, largest, LANES, room);
        const real fading = exp(top[r] - largest);
        top[r] = largest, total[r] *= fading, mean_change[r] *= fading;
        FOR_HEAD_RUNS by_weights[r][n] *= fading, by_changes[r][n] *= fading;
      }
      FOR_OTHERS {
        const real weight = exp(scores[r][c] - (BY_KEYS ? noted[c][0] : largest));
        ((local real *)(weights + OWNED_LINE * WEIGHT_PITCH))[OTHER_LINE] = weight;
        total[r] += weight;
        if (BACKWARD) {
          const real change = weight * (changes[r][c] - (BY_KEYS ? noted[c][1] : 0));
          ((local real *)(weighted_changes + OWNED_LINE * WEIGHT_PITCH))[OTHER_LINE] = change;
          mean_change[r] += change;
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    MIX(by_weights, weights, (PASS == 1 ? other_firsts : other_seconds))
    if (BACKWARD) { MIX(by_changes, weighted_changes, other_firsts) }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  FOR_OWNED {
#if PASS == 0
    const real share = 1 / across_lanes(true, total[r], LANES, room);
    PUT(out, by_weights[r][n] * share)
#elif PASS == 1
    const real sum = across_lanes(true, total[r], LANES, room);
    const real mean = across_lanes(true, mean_change[r], LANES, room) / sum;
    PUT(out, (by_changes[r][n] - mean * by_weights[r][n]) * (scale / sum))
    const int own = first_owned + OWNED_LINE;
    if (lane == 0 && own < POSITIONS) notes[2 * own] = top[r] + log(sum), notes[2 * own + 1] = mean;
#else
    PUT(out + ALL_HEADS_SIZE, by_changes[r][n] * scale)
    PUT(out + 2 * ALL_HEADS_SIZE, by_weights[r][n])
#endif
  }
}
#undef BACKWARD
