// The GPU's kernels for everything but the matmul: a work-item for each number, or for each sample.

kernel void gather(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  const long column = get_global_id(0), row = get_global_id(1);
  if (column >= op->columns) return;
  global const real *scale = locate(&memory, op->side, step), *offset = scale + op->side.stride;
  const long sample = sample_at(&memory, (long)step * memory.batch + op->first_row + row);
  locate(&memory, op->out, step)[row * op->out.stride + column] =
      fma(input_at(&memory, sample * op->columns + column), scale[column], offset[column]);
}

kernel void combine(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  const long column = get_global_id(0), row = get_global_id(1);
  if (column >= op->columns) return;
  global real *out = locate(&memory, op->out, step) + row * op->out.stride + column;
  *out = COMBINED(op->finish, *out, locate(&memory, op->a, step)[row * op->a.stride + column]);
}

kernel void score(MEMORY_PARAMETERS, Launch launch) {
  OPEN_LAUNCH;
  const int row = get_global_id(0);
  if (row < op->rows)
    score_samples(&memory, op, step, row, locate(&memory, op->a, step) + row * op->a.stride,
                  locate(&memory, op->out, step) + row * op->out.stride);
}
