// A GPU program's kernel. The host writes the calls of each stage in place of the loop's body.

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(MEMORY_PARAMETERS, Launch launch,
                                                                  global real *scratch,
                                                                  volatile global uint *counters) {
  local real4 room[ROOM];
  Team team = join(counters, (local uint *)room);
  if (!team.size) launch.end_op = launch.end_tick = INT_MIN;  // a latecomer does nothing
  OPENING;
  // Work that is done ahead starts a tick early. A launch for one stage has only one of the ticks.
  const int first = RESIDENT ? launch.first_tick - LEAD_TICKS : launch.only_tick;
  const int end = RESIDENT ? launch.end_tick : first + 1;
  for (int tick = first; tick < end; tick++) {
    STAGES;
  }
  leave(&team);
}
