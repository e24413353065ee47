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

#define MATRIX_JOB(name, Kind, work)                                                        \
  INLINE void name(const Memory *memory, RECORD(Kind) op, int step, uint job, int size) {   \
    FOR_ENTRIES(op->rows * op->columns, 1) {                                                \
      const int row = index / (offset)op->columns, column = index % (offset)op->columns;    \
      work;                                                                                 \
    }                                                                                       \
  }
#define ENTRY (Rectangle){row, row + 1, column, column + 1}
MATRIX_JOB(dropout_job, Dropout, drop(memory, op, step, row, column))
MATRIX_JOB(permute_job, Permute, permute(memory, op, step, row, column))
MATRIX_JOB(elementwise_job, Elementwise, elementwise(memory, op, step, ENTRY))
#if TENSORS
MATRIX_JOB(take_job, Take, take(memory, op, step, ENTRY))
MATRIX_JOB(scatter_add_job, ScatterAdd, scatter_add(memory, op, step, ENTRY))

// `lanes` items share each entry's terms.
INLINE void reduce_job(const Memory *memory, RECORD(Reduce) op, local real4 *room, int step, uint job, int size,
                       int lanes) {
  const int item = this_item(), depth = op->depth;
  const offset index = (offset)job * size + item / lanes, columns = op->columns;
  const offset row = index / columns, column = index % columns, term_step = op->along_rows ? 1 : op->source.stride;
  global const real *terms = row_of(memory, op->source, step, op->along_rows ? row : row * depth) + column;
  real total = op->adds ? 0 : -INFINITY;
  if (row < op->rows)
    _Pragma("unroll 8") for (int k = item % lanes; k < depth; k += lanes)
      total = reduced(op->adds, total, terms[k * term_step]);
  total = across_lanes(op->adds, total, lanes, room);
  if (row < op->rows && item % lanes == 0) row_of(memory, op->out, step, row)[column] = total;
}
#endif

// An entry is a cell of an image, and in pooling one channel of it.
#define FOR_CELLS(entries_a_cell, at_once)                                                           \
  const uint across = op->picture.cells_across, down = op->picture.cells_down, each = entries_a_cell; \
  FOR_ENTRIES(op->images * down * across * each, at_once)
#define CELL(entry) (uint)(entry) / each / across / down, (uint)(entry) / each / across % down, (uint)(entry) / each % across

INLINE void gather_images_job(const Memory *memory, RECORD(GatherImages) op, int step, uint job, int size) {
  FOR_CELLS(1, 1) gather_pixel(memory, op, step, CELL(index));
}

#define POOLING_JOB(name, Kind, read, write)                                                             \
  INLINE void name(const Memory *memory, RECORD(Kind) op, int step, uint job, int size) {                \
    FOR_CELLS(op->channels, CELLS_AT_ONCE) {                                                             \
      Winner winners[CELLS_AT_ONCE];                                                                     \
      REPEAT(n, CELLS_AT_ONCE) if (n * GROUP < size) {                                                   \
        const uint own = min(index + n * GROUP, end - 1);                                                \
        read(memory, op, step, CELL(own), own % each, winners + n);                                      \
      }                                                                                                  \
      REPEAT(n, CELLS_AT_ONCE) if (n * GROUP < size && index + n * GROUP < end)                          \
        write(memory, op, step, CELL(index + n * GROUP), (uint)(index + n * GROUP) % each, winners + n); \
    }                                                                                                    \
  }
POOLING_JOB(pool_job, Pool, find_winner, store_winner)
POOLING_JOB(unpool_job, Unpool, recall_winner, reward_winner)
