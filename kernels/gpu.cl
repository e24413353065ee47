// The GPU's kernels for everything but the matmul.

// A work-item for each entry of a matrix.
kernel void entries(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  const long row = get_global_id(0) / op->columns, column = get_global_id(0) % op->columns;
  if (row >= op->rows) return;
  if (op->kind == DROPOUT) {
    drop(&memory, op, step, row, column);
  } else if (op->kind == PERMUTE) {
    permute(&memory, op, step, row, column);
  } else if (op->kind == COMBINE) {
    global real *out = row_of(&memory, op->out, step, row) + column;
    *out = COMBINED(op->finish, *out, row_of(&memory, op->a, step, row)[column]);
  } else {
    global const real *scale = locate(&memory, op->side, step), *offset = scale + op->side.stride;
    const long sample = sample_at(&memory, (long)step * memory.batch + op->first_row + row);
    row_of(&memory, op->out, step, row)[column] =
        fma(input_at(&memory, sample * op->columns + column), scale[column], offset[column]);
  }
}

// A work-item for each place of each image, and in pooling for each channel too.
kernel void images(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  const int columns = op->kind == GATHER_IMAGES ? 1 : op->columns;
  const int across = op->picture.cells_across, down = op->picture.cells_down;
  const long place = get_global_id(0) / columns, image = place / across / down;
  if (image < op->rows)
    visit(op->kind, &memory, op, step, image, place / across % down, place % across, get_global_id(0) % columns);
}

// A work-item for each sample.
kernel void score(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  const int row = get_global_id(0);
  if (row < op->rows)
    score_samples(&memory, op, step, row, row_of(&memory, op->a, step, row), row_of(&memory, op->out, step, row));
}
