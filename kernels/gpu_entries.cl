// The GPU's work on single entries. A job is `size` of them, counted row by row.

#define FOR_ENTRIES(total, at_once)                                                                            \
  for (offset index = (offset)job * size + this_item(), end = min((offset)(job + 1) * size, (offset)(total)); \
       index < end; index += at_once * GROUP)

// Gathers whole samples. An item reads several inputs before it writes any, so that their waits overlap.
INLINE void gather_job(const Memory *memory, RECORD(Gather) op, int step, uint job, int size) {
  global const real *scale = locate(memory, op->scaling, step), *offsets = scale + op->scaling.stride;
  const uint columns = op->columns;
  FOR_ENTRIES(op->rows * columns, GATHERED_AT_ONCE) {
    real values[GATHERED_AT_ONCE];
    long from[GATHERED_AT_ONCE];
#define FOR_GATHERED REPEAT(n, GATHERED_AT_ONCE) if (n * GROUP < size)
#define GATHERED ((uint)min(index + n * GROUP, end - 1))
    FOR_GATHERED {
      const long position = (long)step * memory->batch + op->first_sample + GATHERED / columns;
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

#define MATRIX_JOB(name, Kind, ...)                                                         \
  INLINE void name(const Memory *memory, RECORD(Kind) op, int step, uint job, int size) {   \
    FOR_ENTRIES(op->rows * op->columns, 1) {                                                \
      const int row = index / (offset)op->columns, column = index % (offset)op->columns;    \
      __VA_ARGS__;                                                                          \
    }                                                                                       \
  }
#define ENTRY (Rectangle){row, row + 1, column, column + 1}
MATRIX_JOB(dropout_job, Dropout, drop(memory, op, step, row, column))
MATRIX_JOB(permute_job, Permute, permute(memory, op, step, row, column))
MATRIX_JOB(elementwise_job, Elementwise, elementwise(memory, op, step, ENTRY))
#if TENSORS
MATRIX_JOB(reduce_job, Reduce, reduce(memory, op, step, ENTRY))
MATRIX_JOB(take_job, Take, take(memory, op, step, ENTRY))
MATRIX_JOB(scatter_add_job, ScatterAdd, scatter_add(memory, op, step, ENTRY))
#endif

// An entry is a cell of an image, and in pooling one channel of it.
#define IMAGE_JOB(name, Kind, entries_a_cell, ...)                                                   \
  INLINE void name(const Memory *memory, RECORD(Kind) op, int step, uint job, int size) {            \
    const uint across = op->picture.cells_across, down = op->picture.cells_down, each = entries_a_cell; \
    FOR_ENTRIES(op->images * down * across * each, 1) {                                              \
      const uint cell = (uint)index / each, channel = (uint)index % each;                            \
      const uint image = cell / across / down, y = cell / across % down, x = cell % across;          \
      __VA_ARGS__;                                                                                   \
    }                                                                                                \
  }
IMAGE_JOB(gather_images_job, GatherImages, 1, gather_pixel(memory, op, step, image, y, x))
IMAGE_JOB(pool_job, Pool, op->channels, pool_cell(memory, op, step, image, y, x, channel))
IMAGE_JOB(unpool_job, Unpool, op->channels, unpool_cell(memory, op, step, image, y, x, channel))
