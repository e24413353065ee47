// A 3x3 convolution by Winograd's F(2x2, 3x3), with 16 products for four outputs in place of 36.
//
// A square is 2x2 outputs. Its 4x4 inputs and each kernel are transformed, multiplied point by point while the
// channels are summed, and transformed back. A square's arithmetic does not depend on which others are done with it.
// The host defines POINTS, which is 16, and SUMMED_ROWS.

#define FOR_FOUR(i) UNROLL for (int i = 0; i < 4; i++)

// The transformed weights lie in strips of TWO_VECTORS columns. Each point has a row for each channel and a spare one,
// where the first keeps the bias.
INLINE long point_size(long channels) { return (channels + 1) * TWO_VECTORS; }

INLINE void widen_taps(vec a, vec b, vec c, vec *out, int spacing) {
  const real one_half = 0.5f;
  out[0] = a;
  out[spacing] = (a + c + b) * one_half;
  out[2 * spacing] = (a + c - b) * one_half;
  out[3 * spacing] = c;
}

APART void winograd_weights(const Memory *memory, RECORD(WinogradWeights) op, int step) {
  const long channels = op->channels, stride = op->weights.stride, point = point_size(channels);
  ROLLED for (long c = 0; c < op->columns; c += WIDTH) {
    const long column = op->first_column + c;
    global const real *taps = locate(memory, op->weights, step) + c;
    global real *out = locate(memory, op->out, step) + column / TWO_VECTORS * POINTS * point + column % TWO_VECTORS;
    ROLLED for (long channel = 0; channel < channels; channel++, taps += 9 * stride, out += TWO_VECTORS) {
      vec tall[4 * 3], wide[4];
      UNROLL for (int x = 0; x < 3; x++)
        widen_taps(load(taps + x * stride), load(taps + (3 + x) * stride), load(taps + (6 + x) * stride), tall + x, 3);
      FOR_FOUR(y) {
        widen_taps(tall[3 * y], tall[3 * y + 1], tall[3 * y + 2], wide, 1);
        FOR_FOUR(x) store(out + (4 * y + x) * point, wide[x]);
      }
    }
    store(out, op->bias.slots ? load(locate(memory, op->bias, step) + c) : (vec)0);
  }
}

// One row of the transformed inputs, from a sum or difference of two rows of pixels.
INLINE void transform_row(global const real *first, global const real *second, const bool adds, long pixel,
                          global real *out, long point) {
  vec row[4];
  FOR_FOUR(x) {
    const vec a = load(first + x * pixel), b = load(second + x * pixel);
    row[x] = adds ? a + b : a - b;
  }
  store(out, row[0] - row[2]);
  store(out + point, row[1] + row[2]);
  store(out + 2 * point, row[2] - row[1]);
  store(out + 3 * point, row[1] - row[3]);
}

// The number of a square's first output.
INLINE int corner_of(int square, int width) { return 2 * square + 2 * square / width * width; }

APART void transform_inputs(const Memory *memory, RECORD(Squares) op, int step, int first, int count) {
  global const int *corners = memory->tables + op->corners, *taps = memory->tables + op->taps;
  global const int *starts = memory->tables + op->vector_starts;
  global const real *images = locate(memory, op->images, step);
  global real *row = locate(memory, op->transformed, step);
  const long pixel = taps[1] - taps[0], line = taps[3] - taps[0], stride = op->transformed.stride;
  const long point = op->point_rows * stride, vectors = op->vectors;
  ROLLED for (int square = first; square < first + count; square++, row += stride) {
    global const real *corner = images + corners[corner_of(square, op->image_width)];
    ROLLED for (long v = 0; v < vectors; v++) {  // a vector's spare lanes are overwritten by the next
      global const real *top = corner + taps[9 * starts[v]];
      global real *out = row + starts[v];
      transform_row(top, top + 2 * line, false, pixel, out, point);
      transform_row(top + line, top + 2 * line, true, pixel, out + 4 * point, point);
      transform_row(top + 2 * line, top + line, false, pixel, out + 8 * point, point);
      transform_row(top + line, top + 3 * line, false, pixel, out + 12 * point, point);
    }
  }
}

APART void finish_squares(const Memory *memory, RECORD(Winograd) op, int step, int first, int count, long column,
                          global const real *bias) {
  const Ending ending = op->ending;
  const int width = op->inputs.image_width, columns = min(op->columns - column, (long)TWO_VECTORS);
  global const real *sums = locate(memory, op->sums, step);
  global real *out = locate(memory, ending.out, step) + column;
  global real *side = ending.side.slots ? locate(memory, ending.side, step) + column : out;
  ROLLED for (int square = first; square < first + count; square++, sums += TWO_VECTORS) {
    const long corner = corner_of(square, width);
    ROLLED for (int c = 0; c < columns; c += WIDTH) {
      vec left[4], right[4], results[4];
      FOR_FOUR(y) {
        vec row[4];
        FOR_FOUR(x) row[x] = load(sums + (4 * y + x) * SUMMED_ROWS * TWO_VECTORS + c);
        left[y] = row[0] + row[1] + row[2];
        right[y] = row[1] - row[2] - row[3];
      }
      results[0] = left[0] + left[1] + left[2];
      results[1] = right[0] + right[1] + right[2];
      results[2] = left[1] - left[2] - left[3];
      results[3] = right[1] - right[2] - right[3];
      ROLLED for (int i = 0; i < 4; i++) {
        const long pixel = corner + i / 2 * width + i % 2;
        finish(ending.finish, ending.activation, results[i] + load(bias + c), out + pixel * ending.out.stride + c,
               side + pixel * ending.side.stride + c);
      }
    }
  }
}

APART void winograd(const Memory *memory, RECORD(Winograd) op, int step) {
  const Squares in = op->inputs;
  const long stride = in.transformed.stride, point = point_size(in.channels);
  global real *inputs = locate(memory, in.transformed, step), *sums = locate(memory, op->sums, step);
  ROLLED for (int first = 0; first < in.squares; first += in.block) {
    const int count = min(in.block, in.squares - first);
    global const real *weights = locate(memory, op->weights, step);
    transform_inputs(memory, &op->inputs, step, first, count);
    ROLLED for (long column = 0; column < op->columns; column += TWO_VECTORS, weights += POINTS * point) {
      ROLLED for (int p = 0; p < POINTS; p++)
        small_product(sums + p * SUMMED_ROWS * TWO_VECTORS, TWO_VECTORS,
                      (Numbers){inputs + p * in.point_rows * stride, stride, 1}, weights + p * point, TWO_VECTORS, count,
                      in.channels, false);
      finish_squares(memory, op, step, first, count, column, weights + in.channels * TWO_VECTORS);
    }
  }
}
