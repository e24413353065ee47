// The GPU's work on single entries. A job is `size` of them, counted row by row.

#define FOR_ENTRIES(total, at_once)                                                                            \
  for (offset index = (offset)job * size + this_item(), end = min((offset)(job + 1) * size, (offset)(total)); \
       index < end; index += at_once * GROUP)

// Gathers whole samples. An item reads several inputs before it writes any, so that their waits overlap.
INLINE void gather_entries(const Memory *memory, OpPointer op, int step, uint job, int size) {
  global const real *scale = locate(memory, op->side, step), *offsets = scale + op->side.stride;
  const uint columns = op->columns;
  FOR_ENTRIES(op->rows * columns, GATHERED_AT_ONCE) {
    real values[GATHERED_AT_ONCE];
    long from[GATHERED_AT_ONCE];
#define FOR_GATHERED REPEAT(n, GATHERED_AT_ONCE) if (n * GROUP < size)
#define GATHERED ((uint)min(index + n * GROUP, end - 1))
    FOR_GATHERED {
      const long position = (long)step * memory->batch + op->first_row + GATHERED / columns;
      from[n] = sample_at(memory, position) * columns + GATHERED % columns;
    }
    if (memory->byte_inputs) {
      FOR_GATHERED values[n] = memory->inputs[from[n]];
    } else {
      FOR_GATHERED values[n] = ((global const real *)memory->inputs)[from[n]];
    }
    FOR_GATHERED values[n] = fma(values[n], scale[GATHERED % columns], offsets[GATHERED % columns]);
    FOR_GATHERED if (index + n * GROUP < end)
      row_of(memory, op->out, step, GATHERED / columns)[GATHERED % columns] = values[n];
  }
}

INLINE void matrix_entries(const Memory *memory, OpPointer op, int step, uint job, int size) {
  FOR_ENTRIES(op->rows * op->columns, 1) {
    const int row = index / (offset)op->columns, column = index % (offset)op->columns;
    if (op->kind == DROPOUT) {
      drop(memory, op, step, row, column);
    } else if (op->kind == PERMUTE) {
      permute(memory, op, step, row, column);
#if TENSORS
    } else if (op->kind != COMBINE) {
      const Rectangle entry = {row, row + 1, column, column + 1};
      tensor_operation(memory->arena, op, entry);
#endif
    } else {
      global real *out = row_of(memory, op->out, step, row) + column;
      *out = COMBINED(op->finish, *out, row_of(memory, op->a, step, row)[column]);
    }
  }
}

// An entry is a place of an image, and in pooling one channel of it.
INLINE void image_entries(const Memory *memory, OpPointer op, int step, uint job, int size) {
  const uint columns = op->kind == GATHER_IMAGES ? 1 : op->columns;
  const uint across = op->picture.cells_across, down = op->picture.cells_down;
  FOR_ENTRIES(op->rows * down * across * columns, 1) {
    const uint place = (uint)index / columns;
    visit(op->kind, memory, op, step, place / across / down, place / across % down, place % across,
          (uint)index % columns);
  }
}
