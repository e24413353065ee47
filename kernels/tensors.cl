// The operations of tensor graphs, shared by the CPU and GPU kernels. The host declares apply_function().
//
// Each does a rectangle of its output, a vector at a time: all of it on a CPU, and one entry on a GPU.
// Rows are padded to whole vectors. A tensor's matrices have one slot, so the step does not matter.

typedef struct {
  int top, bottom, left, right;
} Rectangle;

#define FOR_ROWS_OF(part) for (long row = part.top; row < part.bottom; row++)
#define FOR_VECTORS_OF(part) for (long c = part.left; c < part.right; c += WIDTH)

// An operand with one row has a stride of 0. One with a single column `repeats` it.
INLINE vec entries_at(global const real *row, long column, bool repeats) {
  return repeats ? (vec)row[0] : load(row + column);
}

INLINE void elementwise(global real *arena, OpPointer op, Rectangle part, const int function) {
  const Operand a = op->a, b = op->b, third = op->start, out = op->out;
  const int repeats = op->repeats;
  FOR_ROWS_OF(part) FOR_VECTORS_OF(part) {
    const vec result = apply_function(function, entries_at(arena + a.offset + row * a.stride, c, repeats & 1),
                                      entries_at(arena + b.offset + row * b.stride, c, repeats & 2),
                                      entries_at(arena + third.offset + row * third.stride, c, repeats & 4));
    store(arena + out.offset + row * out.stride + c, result);
  }
}

INLINE vec reduced(const bool adds, vec total, vec next) {
  return adds ? total + next : next != next ? next : maximum(total, next);  // a NaN survives, wherever it comes
}

// Over each `depth` neighbouring rows.
INLINE void reduce_down(global real *arena, OpPointer op, Rectangle part, const bool adds) {
  const Operand a = op->a, out = op->out;
  const long depth = op->depth;
  FOR_ROWS_OF(part) FOR_VECTORS_OF(part) {
    global const real *source = arena + a.offset + row * depth * a.stride + c;
    vec total = load(source);
    for (long k = 1; k < depth; k++) total = reduced(adds, total, load(source + k * a.stride));
    store(arena + out.offset + row * out.stride + c, total);
  }
}

// Over the `depth` entries of each row.
INLINE void reduce_along(global real *arena, OpPointer op, Rectangle part, const bool adds) {
  const Operand a = op->a, out = op->out;
  const long depth = op->depth, whole = depth / WIDTH * WIDTH;
  FOR_ROWS_OF(part) {
    global const real *source = arena + a.offset + row * a.stride;
    union { vec all; real lane[WIDTH]; } totals = {(vec)(adds ? 0 : -INFINITY)};
    for (long c = 0; c < whole; c += WIDTH) totals.all = reduced(adds, totals.all, load(source + c));
    vec total = (vec)totals.lane[0];  // from here on, every lane holds the same
    for (int i = 1; whole && i < WIDTH; i++) total = reduced(adds, total, (vec)totals.lane[i]);
    for (long c = whole; c < depth; c++) total = reduced(adds, total, (vec)source[c]);
    store(arena + out.offset + row * out.stride, total);
  }
}

// Where the row of `matrix` that the index in `b` names starts. It is held within the `height` rows.
INLINE long indexed_row(global const real *arena, OpPointer op, Operand matrix, long row) {
  const real index = arena[op->b.offset + row * op->b.stride];
  return matrix.offset + (index >= 0 ? (long)min(index, (real)(op->height - 1)) : 0) * matrix.stride;
}

INLINE void take_rows(global real *arena, OpPointer op, Rectangle part) {
  FOR_ROWS_OF(part) {
    global const real *source = arena + indexed_row(arena, op, op->a, row);
    global real *out = arena + op->out.offset + row * op->out.stride;
    FOR_VECTORS_OF(part) store(out + c, load(source + c));
  }
}

// `b` has the row of `a` for each entry, and `start` the column.
INLINE void take_entries(global real *arena, OpPointer op, Rectangle part) {
  const Operand a = op->a, rows = op->b, columns = op->start, out = op->out;
  const long row_step = op->repeats & 2 ? 0 : 1, column_step = op->repeats & 4 ? 0 : 1;
  FOR_ROWS_OF(part) SCALAR for (long c = part.left; c < part.right; c++) {
    const int from_row = arena[rows.offset + row * rows.stride + c * row_step];
    const int from_column = arena[columns.offset + row * columns.stride + c * column_step];
    arena[out.offset + row * out.stride + c] = arena[a.offset + from_row * a.stride + from_column];
  }
}

// Adds the `depth` rows of `a` in order, a column to an item, so that no two items touch one entry.
INLINE void scatter_add(global real *arena, OpPointer op, Rectangle part) {
  const Operand a = op->a, out = op->out;
  for (long row = 0; row < op->height; row++)
    FOR_VECTORS_OF(part) store(arena + out.offset + row * out.stride + c, (vec)0);
  for (long k = 0; k < op->depth; k++) {
    global real *sums = arena + indexed_row(arena, op, out, k);
    FOR_VECTORS_OF(part) store(sums + c, load(sums + c) + load(arena + a.offset + k * a.stride + c));
  }
}

// Each function, and each kind of reduction, gets loops of its own.
INLINE void tensor_operation(global real *arena, OpPointer op, Rectangle part) {
#define FUNCTION_CASE(function) case function: elementwise(arena, op, part, function); break;
  const bool adds = op->function == FUNCTION_add;
  if (op->kind == ELEMENTWISE) switch (op->function) { FUNCTIONS(FUNCTION_CASE) }
  else if (op->kind == REDUCE_DOWN && adds) reduce_down(arena, op, part, true);
  else if (op->kind == REDUCE_DOWN) reduce_down(arena, op, part, false);
  else if (op->kind == REDUCE_ALONG && adds) reduce_along(arena, op, part, true);
  else if (op->kind == REDUCE_ALONG) reduce_along(arena, op, part, false);
  else if (op->kind == TAKE && op->start.slots) take_entries(arena, op, part);
  else if (op->kind == TAKE) take_rows(arena, op, part);
  else if (op->kind == SCATTER_ADD) scatter_add(arena, op, part);
}
