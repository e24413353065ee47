// A routine for a record that has no file of its own. The host repeats this file for each, and defines its record first.

LINKAGE void NAME(ROUTINE_PARAMETERS, OFFSETS) {
  const Memory memory = {arena, tables, inputs, targets, order,
                         first_position, samples, end_position, batch, byte_inputs};
  KIND op = FIELDS;
  PLACE_OPERANDS;
#if LANES
  DO_JOB(&memory, &op, room, step, job, JOB_SIZE, LANES);
#else
  DO_JOB(&memory, &op, step, job, JOB_SIZE);
#endif
}
