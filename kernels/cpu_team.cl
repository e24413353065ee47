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

// Linux's scheduler calls, where the kernel can make them. Elsewhere they do nothing, and threads just spin.
#if NATIVE && LINUX && defined(__x86_64__)
enum { YIELD = 24, SET_AFFINITY = 203, GET_AFFINITY = 204, GET_CPU = 309, SPINS = 1000 };
#define pause() __asm__ volatile("pause")
INLINE long system_call(long number, size_t a, size_t b, size_t c) {
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
  return number;
}
#elif NATIVE && LINUX && defined(__aarch64__)
enum { YIELD = 124, SET_AFFINITY = 122, GET_AFFINITY = 123, GET_CPU = 168, SPINS = 20000 };
#define pause()
INLINE long system_call(long number, size_t a, size_t b, size_t c) {
  __asm__ volatile("mov x8, %0\n mov x0, %1\n mov x1, %2\n mov x2, %3\n svc #0\n mov %0, x0"
                   : "+r"(number) : "r"(a), "r"(b), "r"(c) : "x0", "x1", "x2", "x8", "memory");
  return number;
}
#else
enum { YIELD, SET_AFFINITY, GET_AFFINITY, GET_CPU, SPINS };
#define pause()
INLINE long system_call(long number, size_t a, size_t b, size_t c) { return -1; }
#endif

// After a short spin, offers the core to whoever else wants it: perhaps the one being waited for.
INLINE void idle(uint spins) {
  if (spins >= SPINS) system_call(YIELD, 0, 0, 0);
  else pause();
}

INLINE volatile global int *line_of(const Team *team, int member) { return team->lines + (2 + member) * LINE_INTS; }

INLINE void meet(Team *team) {
  if (team->size == 1) return;
  const int meeting = ++team->meetings;
  write_shared(line_of(team, team->member), meeting);
  for (int other = 0; other < team->size; other++)
    for (uint spins = 0; read_shared(line_of(team, other)) < meeting; spins++) idle(spins);
}

// Linux often wakes two members on one core, and takes many milliseconds to part them. A member that
// finds itself sharing steps aside, by briefly forbidding itself the team's cores. Nobody stays pinned.
static void spread_out(Team *team) {
  uint cpu = 0;
  system_call(GET_CPU, (size_t)&cpu, 0, 0);
  line_of(team, team->member)[1] = cpu;
  meet(team);
  bool shares = false;
  for (int other = 0; other < team->member; other++) shares |= line_of(team, other)[1] == cpu;
  uint allowed[32] = {0}, vacant[32];
  if (!shares || system_call(GET_AFFINITY, 0, sizeof allowed, (size_t)allowed) < 0) return;
  for (int i = 0; i < 32; i++) vacant[i] = allowed[i];
  for (int other = 0; other < team->size; other++) {
    const uint taken = line_of(team, other)[1];
    vacant[taken / 32 % 32] &= ~(1u << taken % 32);
  }
  if (system_call(SET_AFFINITY, 0, sizeof vacant, (size_t)vacant) == 0)
    system_call(SET_AFFINITY, 0, sizeof allowed, (size_t)allowed);
}

// Returns false to a latecomer.
static bool join(Team *team, volatile global int *lines, int invited) {
  *team = (Team){lines, 0, 1, 0};
  if (invited == 1) return true;
  volatile global int *roll = lines, *size = lines + LINE_INTS;
  team->member = atomic_inc(roll);
  if (team->member >= CLOSED) return false;
  if (team->member == 0) {
    for (uint spins = 0; spins < PATIENCE && read_shared(roll) < invited; spins++) idle(SPINS);
    write_shared(size, atomic_add(roll, CLOSED));
  }
  while (!(team->size = read_shared(size))) idle(SPINS);
  spread_out(team);
  return true;
}
