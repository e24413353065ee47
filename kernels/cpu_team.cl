// Lets the work-groups of one launch act as a team of threads.
//
// OpenCL does not promise that work-groups run at the same time, so a barrier among all of them
// could wait for ever. The launch therefore opens with a roll call. Those who answer in time are
// certainly running, and share the work; latecomers leave. Results do not depend on who came.

#define CLOSED 0x10000
#define PATIENCE 20000  // yields while threads wake up: several milliseconds

typedef struct {
  volatile global int *lines;  // zero at launch: the roll, the team's size, then a counter for each member
  int member, size, meetings;
} Team;

#if NATIVE
#define read_shared(address) __atomic_load_n((volatile int *)(size_t)(address), __ATOMIC_ACQUIRE)
#define write_shared(address, value) __atomic_store_n((volatile int *)(size_t)(address), value, __ATOMIC_RELEASE)
#else
#define read_shared(address) atomic_add(address, 0)
#define write_shared(address, value) (mem_fence(CLK_GLOBAL_MEM_FENCE), atomic_xchg(address, value))
#endif

#if defined(__x86_64__)
#define SPINS 1000  // each with a pause
#else
#define SPINS 20000
#endif

// After a short spin, offers the core to whoever else wants it: perhaps the one being waited for.
INLINE void idle(uint spins) {
#if NATIVE && LINUX && defined(__x86_64__)
  long call = 24;  // sched_yield
  if (spins >= SPINS) __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
  else __asm__ volatile("pause");
#elif NATIVE && LINUX && defined(__aarch64__)
  if (spins >= SPINS) __asm__ volatile("mov x8, #124\n svc #0" : : : "x0", "x8", "memory");
#endif
}

// Returns false to a latecomer.
static bool join(Team *team, volatile global int *lines, int invited) {
  *team = (Team){lines, 0, 1, 0};
  if (invited == 1) return true;
  volatile global int *roll = lines, *size = lines + LINE_INTS;
  team->member = atomic_inc(roll);
  if (team->member >= CLOSED) return false;
  if (team->member == 0) {
    for (int spins = 0; spins < SPINS + PATIENCE && read_shared(roll) < invited; spins++) idle(spins);
    write_shared(size, atomic_add(roll, CLOSED));
  }
  for (int spins = 0; !(team->size = read_shared(size)); spins++) idle(spins);
  return true;
}

INLINE void meet(Team *team) {
  if (team->size == 1) return;
  volatile global int *counters = team->lines + 2 * LINE_INTS;
  const int meeting = ++team->meetings;
  write_shared(counters + team->member * LINE_INTS, meeting);
  for (int other = 0; other < team->size; other++)
    for (int spins = 0; read_shared(counters + other * LINE_INTS) < meeting; spins++) idle(spins);
}
