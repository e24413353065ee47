// The gradient by 3x3 kernels, as the transpose of cpu_winograd.cl: δ is transformed too, each point's products are
// summed over squares, and the sums are transformed back to taps.
//
// That is done for one image at a time, or a fixed part of a large one. So no bit depends on the micro-batches.

APART void transform_delta(const Memory *memory, RECORD(WinogradGradient) op, int step, int first, int count,
                           long column) {
  const long stride = op->delta.stride, width = op->inputs.image_width, point = op->inputs.point_rows * TWO_VECTORS;
  const int columns = min(op->columns - column, (long)TWO_VECTORS);
  global const real *delta = locate(memory, op->delta, step) + column;
  global real *out = locate(memory, op->changes, step);
  ROLLED for (int square = first; square < first + count; square++, out += TWO_VECTORS) {
    global const real *top = delta + corner_of(square, width) * stride, *bottom = top + width * stride;
    ROLLED for (int c = 0; c < columns; c += WIDTH) {
      const vec a = load(top + c), b = load(top + stride + c), d = load(bottom + c), e = load(bottom + stride + c);
      const vec left[4] = {a, a + d, a - d, -d}, right[4] = {b, b + e, b - e, -e};
      FOR_FOUR(y) {
        global real *row = out + 4 * y * point + c;
        store(row, left[y]);
        store(row + point, left[y] + right[y]);
        store(row + 2 * point, left[y] - right[y]);
        store(row + 3 * point, -right[y]);
      }
    }
  }
}

// The transpose of `widen_taps`.
INLINE void narrow_points(const vec *points, int spacing, vec *out) {
  const real one_half = 0.5f;
  const vec mean = (points[spacing] + points[2 * spacing]) * one_half;
  out[0] = points[0] + mean;
  out[1] = (points[spacing] - points[2 * spacing]) * one_half;
  out[2] = mean + points[3 * spacing];
}

APART void add_to_taps(global const real *sums, global real *totals, int channels) {
  ROLLED for (int channel = 0; channel < channels; channel++, sums += TWO_VECTORS, totals += 9 * TWO_VECTORS)
    ROLLED for (int c = 0; c < TWO_VECTORS; c += WIDTH) {
      vec points[4], narrow[4 * 3], taps[3];
      FOR_FOUR(y) {
        FOR_FOUR(x) points[x] = load(sums + (4 * y + x) * SUMMED_ROWS * TWO_VECTORS + c);
        narrow_points(points, 1, narrow + 3 * y);
      }
      UNROLL for (int x = 0; x < 3; x++) {
        narrow_points(narrow + x, 3, taps);
        UNROLL for (int y = 0; y < 3; y++) {
          global real *total = totals + (3 * y + x) * TWO_VECTORS + c;
          store(total, load(total) + taps[y]);
        }
      }
    }
}

APART void winograd_gradient(const Memory *memory, RECORD(WinogradGradient) op, int step) {
  const Squares in = op->inputs;
  const long stride = in.transformed.stride;
  global real *inputs = locate(memory, in.transformed, step), *changes = locate(memory, op->changes, step);
  global real *sums = locate(memory, op->sums, step);
  ROLLED for (int first = 0, count; first < in.squares; first += count) {
    count = min(in.block, op->image_squares - first % op->image_squares);
    transform_inputs(memory, &op->inputs, step, first, count);
    global real *totals = locate(memory, op->totals, step);
    ROLLED for (long column = 0; column < op->columns; column += TWO_VECTORS, totals += 9 * in.channels * TWO_VECTORS) {
      transform_delta(memory, op, step, first, count, column);
      ROLLED for (int channel = 0; channel < in.channels; channel += SUMMED_ROWS) {
        const int channels = min(SUMMED_ROWS, (int)in.channels - channel);
        ROLLED for (int p = 0; p < POINTS; p++)
          small_product(sums + p * SUMMED_ROWS * TWO_VECTORS, TWO_VECTORS,
                        (Numbers){inputs + p * in.point_rows * stride + channel, 1, stride},
                        changes + p * in.point_rows * TWO_VECTORS, TWO_VECTORS, channels, count, false);
        add_to_taps(sums, totals + 9 * channel * TWO_VECTORS, channels);
      }
    }
  }
}

// The totals lie in strips of TWO_VECTORS columns. This starts or ends those of one panel.
APART void winograd_totals(const Memory *memory, RECORD(WinogradTotals) op, int step) {
  const Ending ending = op->ending;
  real factors[FACTORS];
  if (ending.finish == OPTIMIZE) UNROLL for (int i = 0; i < FACTORS; i++) factors[i] = locate(memory, ending.side, step)[i];
  ROLLED for (long c = 0; c < op->columns; c += WIDTH) {
    const long column = op->first_column + c;
    global real *total = locate(memory, op->totals, step) + column / TWO_VECTORS * op->rows * TWO_VECTORS + column % TWO_VECTORS;
    global real *panel = ending.out.slots ? locate(memory, ending.out, step) + c : 0;
    ROLLED for (long row = 0, at = 0; row < op->rows; row++, at += ending.out.stride, total += TWO_VECTORS) {
      if (op->starts) store(total, panel ? load(panel + at) : (vec)0);
      else if (ending.finish == OPTIMIZE) step_weights(load(total), panel + at, ending.state_spacing, factors);
      else store(panel + at, load(total));
    }
  }
}
