// Scores samples on a GPU. A job is `samples` of them, and `lanes` items share each one's outputs.

// `lanes` divides GROUP.
INLINE void score_job(const Memory *memory, RECORD(Score) op, local real4 *room, int step, uint job, int samples,
                      int lanes) {
  const int outputs = op->columns, item = this_item(), lane = item % lanes;
  const int row = min((int)(job * samples + item / lanes), (int)op->rows - 1);
  const bool works = item / lanes < samples && job * samples + item / lanes < op->rows;
  real share;
  const long sample = target_of(memory, op, step, op->first_row + row, &share);
  global const real *z = row_of(memory, op->outputs, step, row);
  global const real *targets = memory->targets + sample * (DENSE_TARGETS ? outputs : 1);
  const real label = targets[0];
#define FOR_OUTPUTS for (int c = lane; works && c < outputs; c += lanes)

  real top = -INFINITY, best = lane;
  FOR_OUTPUTS {
    const real merit = merit_of(z[c]);
    best = merit > top ? c : best;
    top = maximum(merit, top);
  }
  const real own_top = top;
  top = across_lanes(false, own_top, lanes, room);
  best = -across_lanes(false, own_top < top ? -INFINITY : -best, lanes, room);  // the first of equals
  if (RANKS_BY_SUMS) top = logit_of(top);

  real total = 0;
  if (SOFTMAX) {
    FOR_OUTPUTS total += exponential(logit_of(z[c]) - top);
    total = across_lanes(true, total, lanes, room);
  }
  const real shift = SOFTMAX ? log(total) : 0;

  // Through a log-softmax, the gradient g becomes g - softmax * sum(g).
  real loss = 0, slopes = 0, y = 0, term = 0, slope = 0;
#define LOSS_TERM                                          \
  y = DENSE_TARGETS ? targets[c] : label == c ? 1 : 0; \
  loss_term(SOFTMAX ? logit_of(z[c]) - top - shift : z[c], smoothed(op, y), &term, &slope)
  FOR_OUTPUTS {
    LOSS_TERM;
    loss += term;
    slopes += slope;
  }
  loss = across_lanes(true, loss, lanes, room);
  const real pull = SOFTMAX ? across_lanes(true, slopes, lanes, room) / total : 0;
  global real *error = row_of(memory, op->error, step, row), *scores = row_of(memory, op->scores, step, row);
  FOR_OUTPUTS {
    LOSS_TERM;
    if (SOFTMAX) slope = (slope - pull * exponential(logit_of(z[c]) - top)) * logit_slope(z[c]);
    error[c] = slope * share;
    if (op->error_width > outputs) {
      rule_signal(slope, y, &slope);
      error[outputs + c] = slope * share;
    }
  }
  if (works && lane == 0) scores[0] = loss, scores[1] = best;
}
