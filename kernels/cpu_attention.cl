// Attention on a CPU, one head of one sequence at a time.
//
// QUERIES positions lie across the lanes, so a softmax runs down the rows and needs no shuffles. Only their scores
// are stored, and the backward pass works them out again.

#define QUERIES TWO_VECTORS

// It writes no column too many, since those are another head's.
APART void copy_scaled(global const real *source, long source_stride, global real *out, long out_stride, int rows,
                       int columns, real scale) {
  ROLLED for (int row = 0; row < rows; row++, source += source_stride, out += out_stride)
    ROLLED for (int c = 0; c < columns; c += WIDTH) {
      if (c + WIDTH <= columns) store(out + c, load(source + c) * scale);
      else store_first(out + c, load(source + c) * scale, columns - c);
    }
}

// Turns each column of scores into probabilities. A query at `position` sees no later key.
APART void softmax_down(global real *scores, int keys, int first_position, real scale) {
  Lanes position;
  UNROLL for (int i = 0; i < WIDTH; i++) position.lane[i] = first_position + i;
  ROLLED for (int c = 0; c < QUERIES; c += WIDTH, position.all += WIDTH) {
#define FOR_KEYS ROLLED for (int k = 0, at = c; k < keys; k++, at += QUERIES)
    vec top = load(scores + c), total = (vec)0;
    FOR_KEYS top = position.all < (real)k ? top : maximum(top, load(scores + at));
    FOR_KEYS {
      const vec weight = position.all < (real)k ? (vec)0 : exponential((load(scores + at) - top) * scale);
      store(scores + at, weight);
      total += weight;
    }
    const vec inverse = 1 / total;
    FOR_KEYS store(scores + at, load(scores + at) * inverse);
  }
}

// From the gradient by the probabilities, in `changes`, to that by the scores.
APART void through_softmax(global const real *probabilities, global real *changes, int keys) {
  ROLLED for (int c = 0; c < QUERIES; c += WIDTH) {
    vec mean = (vec)0;
    FOR_KEYS mean = multiply_add(load(probabilities + at), load(changes + at), mean);
    FOR_KEYS store(changes + at, (load(changes + at) - mean) * load(probabilities + at));
  }
}

// Each row of `source` becomes a column. Columns past the last are zero.
INLINE void across_lanes(global const real *source, long stride, global real *out, int count, int size) {
  if (count <= WIDTH) ROLLED for (int row = 0; row < size; row++) store(out + row * QUERIES + WIDTH, (vec)0);
  transpose(source, stride, out, QUERIES, size, count);
}

// `Attention.room` in ops.py counts the room that this lays out.
APART void attend(RECORD(Attention) op, global const real *q, global const real *cotangent, global real *out,
                  global real *room) {
  const int size = op->head_size, positions = op->positions, width = op->width;
  const long stride = op->packed.stride, out_stride = op->out.stride, cotangent_stride = op->cotangent.stride;
  const long wide = (size + QUERIES - 1) / QUERIES * QUERIES, tall = positions + STRIPE;
  const real scale = 1 / sqrt((real)size);
  global const real *k = q + width, *v = k + width;
  global real *turned = room, *rows = turned + (wide + STRIPE) * QUERIES, *probabilities = rows + QUERIES * wide;
  global real *changes = probabilities + tall * QUERIES, *by_k = changes + tall * QUERIES, *by_v = by_k + tall * wide;
  if (cotangent) ROLLED for (long at = 0; at < 2 * tall * wide; at += WIDTH) store(by_k + at, (vec)0);

  ROLLED for (int first = 0; first < positions; first += QUERIES) {
    const int count = min(QUERIES, positions - first), keys = op->causal ? first + count : positions;
    across_lanes(q + first * stride, stride, turned, count, size);
    small_product(probabilities, QUERIES, (Numbers){k, stride, 1}, turned, QUERIES, keys, size, false);
    softmax_down(probabilities, keys, op->causal ? first : positions, scale);
    if (cotangent) {
      global const real *by_out = cotangent + first * cotangent_stride;
      across_lanes(by_out, cotangent_stride, turned, count, size);
      small_product(changes, QUERIES, (Numbers){v, stride, 1}, turned, QUERIES, keys, size, false);
      through_softmax(probabilities, changes, keys);
      copy_scaled(by_out, cotangent_stride, rows, wide, count, size, 1);
      ROLLED for (int c = 0; c < size; c += QUERIES)
        small_product(by_v + c, wide, (Numbers){probabilities, QUERIES, 1}, rows + c, wide, keys, count, true);
      copy_scaled(q + first * stride, stride, rows, wide, count, size, 1);
      ROLLED for (int c = 0; c < size; c += QUERIES)
        small_product(by_k + c, wide, (Numbers){changes, QUERIES, 1}, rows + c, wide, keys, count, true);
      small_product(turned, QUERIES, (Numbers){k, 1, stride}, changes, QUERIES, size, keys, false);
    } else {
      small_product(turned, QUERIES, (Numbers){v, 1, stride}, probabilities, QUERIES, size, keys, false);
    }
    transpose(turned, QUERIES, rows, wide, count, size);
    copy_scaled(rows, wide, out + first * out_stride, out_stride, count, size, cotangent ? scale : 1);
  }
  if (cotangent) {
    copy_scaled(by_k, wide, out + width, out_stride, positions, size, scale);
    copy_scaled(by_v, wide, out + 2 * width, out_stride, positions, size, 1);
  }
}

APART void attention(const Memory *memory, RECORD(Attention) op, int step) {
  ROLLED for (long row = 0; row < op->sequences * op->positions; row += op->positions)
    ROLLED for (long head = op->first_head; head < op->end_head; head++) {
      const long column = head * op->head_size;
      global const real *cotangent = op->cotangent.slots ? row_of(memory, op->cotangent, step, row) + column : 0;
      attend(op, row_of(memory, op->packed, step, row) + column, cotangent,
             row_of(memory, op->out, step, row) + column, locate(memory, op->room, step));
    }
}
