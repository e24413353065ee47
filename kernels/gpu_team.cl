// Lets the work-groups of one launch meet between stages, so that the kernel can stay for many steps.
//
// A GPU need not run all of a launch's groups at once, and a barrier among them could then wait for ever.
// So the launch opens with a roll call, as on a CPU. Groups that answer in time are certainly running, and share
// the jobs; latecomers leave. Results do not depend on who came.

typedef struct {
  volatile global uint *counters;  // zero between launches
  uint member, size, arrivals;
} Team;

#if RESIDENT
#define SPACING 32  // gives each counter a cache line
enum { ROLL = 0, SIZE = SPACING, ARRIVED = 2 * SPACING, LEFT = 3 * SPACING };
#define CLOSED 0x10000
#define PATIENCE 1000  // looks at the roll: about half a millisecond

// Arriving publishes the group's writes, and looking drops what the cache holds of other groups' memory.
#if NVIDIA
INLINE void arrive(volatile global uint *counter) {
  __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}

INLINE uint look(volatile global uint *counter) {
  uint value;
  __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
#else
#define arrive(counter) (mem_fence(CLK_GLOBAL_MEM_FENCE), atomic_inc(counter))
#define look(counter) atomic_add(counter, 0)
#endif

// A latecomer gets a team of size 0.
INLINE Team join(volatile global uint *counters, local uint *answer) {
  if (get_local_id(0) == 0) {
    const uint member = atomic_inc(counters + ROLL);
    if (member == 0) {
      for (int looks = 0; looks < PATIENCE && look(counters + ROLL) < get_num_groups(0); looks++) {}
      atomic_xchg(counters + SIZE, atomic_add(counters + ROLL, CLOSED));
    }
    uint size = 0;
    while (member < CLOSED && !size) size = look(counters + SIZE);
    answer[0] = member, answer[1] = size;
  }
  sync_group();
  const Team team = {counters, answer[0], answer[1], 0};
  sync_group();
  return team;
}

INLINE void meet(Team *team) {
  team->arrivals += team->size;
  sync_group();
  if (get_local_id(0) == 0 && team->size > 1) {
    arrive(team->counters + ARRIVED);
    while ((int)(look(team->counters + ARRIVED) - team->arrivals) < 0) {}  // right also once the count wraps round
  }
  sync_group();
}

// The last group to leave clears the counters for the next launch.
INLINE void leave(const Team *team) {
  if (get_local_id(0) == 0 && atomic_inc(team->counters + LEFT) == get_num_groups(0) - 1)
    for (int counter = ROLL; counter <= LEFT; counter += SPACING) team->counters[counter] = 0;
}

#else  // Each stage is a launch of its own.

INLINE Team join(volatile global uint *counters, local uint *answer) {
  const Team team = {counters, get_group_id(0), get_num_groups(0), 0};
  return team;
}

#define meet(team)
#define leave(team)
#endif
