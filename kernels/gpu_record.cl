// A routine for anything but a matmul. The host repeats this file for each, and defines its RECORD first.

LINKAGE void NAME(ROUTINE_PARAMETERS) {
  const Memory memory = {arena, tables, inputs, targets, order,
                         first_position, samples, end_position, batch, byte_inputs};
  Op op = RECORD;
  op.out.offset = out_at, op.a.offset = a_at, op.b.offset = b_at, op.start.offset = start_at, op.side.offset = side_at;
#if LANES
  score_samples(&memory, &op, room, step, job, JOB_SIZE, LANES);
#else
  if (op.kind == GATHER) gather_entries(&memory, &op, step, job, JOB_SIZE);
  else if (op.picture.height) image_entries(&memory, &op, step, job, JOB_SIZE);
  else matrix_entries(&memory, &op, step, job, JOB_SIZE);
#endif
}
