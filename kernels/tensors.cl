// The general operations of tensor graphs, shared by the CPU and GPU kernels. The host declares apply_function().
//
// Each does a rectangle of its output, a vector at a time: all of it on a CPU, and one entry on a GPU.

typedef struct {
  int top, bottom, left, right;
} Rectangle;

#define FOR_ROWS_OF(part) for (long row = part.top; row < part.bottom; row++)
#define FOR_VECTORS_OF(part) for (long c = part.left; c < part.right; c += WIDTH)

// A row of the output, as one of a sample's own.
typedef struct {
  long row, sample, own;
} Cursor;

INLINE Cursor cursor_at(int row, int sample_rows) {
  const Cursor at = {row, row / sample_rows, row % sample_rows};
  return at;
}

INLINE void advance(Cursor *at, long sample_rows) {
  at->row++;
  if (++at->own == sample_rows) at->own = 0, at->sample++;
}

#define FOR_SAMPLE_ROWS(part) \
  for (Cursor at = cursor_at(part.top, sample_rows); at.row < part.bottom; advance(&at, sample_rows))

// An Input, located for this step.
typedef struct {
  global const real *first;
  long sample_stride, row_stride, column_step;
} Reader;

INLINE Reader reader_of(const Memory *memory, Input input, int step) {
  const long stride = input.matrix.stride;
  const Reader reader = {locate(memory, input.matrix, step), input.sample_step * stride, input.row_step * stride,
                         input.column_step};
  return reader;
}

INLINE global const real *row_at(Reader reader, long sample, long own) {
  return reader.first + sample * reader.sample_stride + own * reader.row_stride;
}

INLINE vec entries_at(Reader reader, Cursor at, long column) {
  global const real *row = row_at(reader, at.sample, at.own);
  return reader.column_step ? load(row + column) : (vec)row[0];
}

INLINE void elementwise_as(const int function, const Memory *memory, RECORD(Elementwise) op, int step, Rectangle part) {
  const Reader x = reader_of(memory, op->a, step), y = reader_of(memory, op->b, step);
  const Reader z = reader_of(memory, op->c, step);
  global real *out = locate(memory, op->out, step);
  const long stride = op->out.stride, sample_rows = op->sample_rows;
  const long exact_from = op->has_spare_lanes ? part.right : part.right - WIDTH + 1;
  FOR_SAMPLE_ROWS(part) FOR_VECTORS_OF(part) {
    const vec result = apply_function(function, entries_at(x, at, c), entries_at(y, at, c), entries_at(z, at, c));
    if (c < exact_from) store(out + at.row * stride + c, result);
    else store_first(out + at.row * stride + c, result, part.right - c);
  }
}

// Each function gets a loop of its own.
INLINE void elementwise(const Memory *memory, RECORD(Elementwise) op, int step, Rectangle part) {
#define FUNCTION_CASE(function) case function: elementwise_as(function, memory, op, step, part); break;
  switch (op->function) { FUNCTIONS(FUNCTION_CASE) }
}

INLINE vec reduced(const bool adds, vec total, vec next) {
  return adds ? total + next : next != next ? next : maximum(total, next);  // a NaN survives, wherever it comes
}

#if WIDTH > 1 && TENSORS  // a GPU shares each sum among several items
// Over each `depth` neighbouring rows.
INLINE void reduce_down(const bool adds, global const real *source, global real *out, RECORD(Reduce) op,
                        Rectangle part) {
  const long depth = op->depth, stride = op->source.stride, out_stride = op->out.stride;
  FOR_ROWS_OF(part) FOR_VECTORS_OF(part) {
    global const real *terms = source + row * depth * stride + c;
    vec total = load(terms);
    for (long k = 1; k < depth; k++) total = reduced(adds, total, load(terms + k * stride));
    store(out + row * out_stride + c, total);
  }
}

// Over the `depth` entries of each row.
INLINE void reduce_along(const bool adds, global const real *source, global real *out, RECORD(Reduce) op,
                         Rectangle part) {
  const long depth = op->depth, whole = depth / WIDTH * WIDTH, stride = op->source.stride, out_stride = op->out.stride;
  FOR_ROWS_OF(part) {
    global const real *terms = source + row * stride;
    union { vec all; real lane[WIDTH]; } totals = {(vec)(adds ? 0 : -INFINITY)};
    for (long c = 0; c < whole; c += WIDTH) totals.all = reduced(adds, totals.all, load(terms + c));
    vec total = (vec)totals.lane[0];  // from here on, every lane holds the same
    for (int i = 1; whole && i < WIDTH; i++) total = reduced(adds, total, (vec)totals.lane[i]);
    for (long c = whole; c < depth; c++) total = reduced(adds, total, (vec)terms[c]);
    store(out + row * out_stride, total);
  }
}

INLINE void reduce(const Memory *memory, RECORD(Reduce) op, int step, Rectangle part) {
  global real *source = locate(memory, op->source, step), *out = locate(memory, op->out, step);
  if (op->along_rows && op->adds) reduce_along(true, source, out, op, part);
  else if (op->along_rows) reduce_along(false, source, out, op, part);
  else if (op->adds) reduce_down(true, source, out, op, part);
  else reduce_down(false, source, out, op, part);
}
#endif

#if TENSORS
// An index, held within `height` rows.
INLINE long held_within(real index, long height) { return index >= 0 ? (long)min(index, (real)(height - 1)) : 0; }

INLINE void take(const Memory *memory, RECORD(Take) op, int step, Rectangle part) {
  const Reader source = reader_of(memory, op->source, step), rows = reader_of(memory, op->from_rows, step);
  global real *out = locate(memory, op->out, step);
  const long stride = op->out.stride, height = op->height, sample_rows = op->sample_rows;
  if (!op->from_columns.matrix.slots) {
    FOR_SAMPLE_ROWS(part) {
      global const real *taken = row_at(source, at.sample, held_within(*row_at(rows, at.sample, at.own), height));
      FOR_VECTORS_OF(part) store(out + at.row * stride + c, load(taken + c));
    }
    return;
  }
  const Reader columns = reader_of(memory, op->from_columns, step);
  FOR_SAMPLE_ROWS(part) SCALAR for (long c = part.left; c < part.right; c++) {
    const int from_row = row_at(rows, at.sample, at.own)[c * rows.column_step];
    const int from_column = row_at(columns, at.sample, at.own)[c * columns.column_step];
    out[at.row * stride + c] = row_at(source, at.sample, from_row)[from_column];
  }
}

// A row of the rectangle is a sample. Its rows are added in order, a column to an item, so no two touch one entry.
INLINE void scatter_add(const Memory *memory, RECORD(ScatterAdd) op, int step, Rectangle part) {
  const Reader places = reader_of(memory, op->to_rows, step);
  const long depth = op->depth, height = op->height, stride = op->source.stride, out_stride = op->out.stride;
  FOR_ROWS_OF(part) {
    global real *source = row_of(memory, op->source, step, row * depth);
    global real *out = row_of(memory, op->out, step, row * height);
    for (long k = 0; k < height; k++) FOR_VECTORS_OF(part) store(out + k * out_stride + c, (vec)0);
    for (long k = 0; k < depth; k++) {
      global real *sums = out + held_within(*row_at(places, row, k), height) * out_stride;
      FOR_VECTORS_OF(part) store(sums + c, load(sums + c) + load(source + k * stride + c));
    }
  }
}
#endif
