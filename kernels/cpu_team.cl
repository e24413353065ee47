// Lets the work-groups of one launch act as a team of threads, each with its own list of work.
//
// OpenCL does not promise that work-groups run at the same time, so one that waits for another could wait for ever.
// The launch therefore opens with a roll call. If anyone fails to answer in time, nothing is run, and the host
// launches a plan for those who did.

#define CLOSED 0x10000
#define PATIENCE 20000  // yields while threads wake up: several milliseconds

// What others wait on: a count that only rises, in a cache line of its own.
typedef struct {
  int count, sleepers;
  int core, stalled;  // of a team's member: where it runs, and the percentage of a launch that it stalled for
  int padding[LINE_INTS - 4];
} Counter;
typedef volatile global Counter *Shared;

#if NATIVE
#define read_shared(address) __atomic_load_n((volatile int *)(size_t)(address), __ATOMIC_ACQUIRE)
#define write_shared(address, value) __atomic_store_n((volatile int *)(size_t)(address), value, __ATOMIC_RELEASE)
#else
#define read_shared(address) atomic_add(address, 0)
#define write_shared(address, value) (mem_fence(CLK_GLOBAL_MEM_FENCE), atomic_xchg(address, value))
#endif

// Linux's scheduler calls, where the kernel can make them. Elsewhere they do nothing, and threads just spin.
#if NATIVE && LINUX && defined(__x86_64__)
enum { YIELD = 24, SET_AFFINITY = 203, GET_AFFINITY = 204, GET_CPU = 309, FUTEX = 202, SPINS = 1000 };
#define pause() __asm__ volatile("pause")
INLINE long system_call(long number, size_t a, size_t b, size_t c, size_t d) {
  __asm__ volatile("mov %4, %%r10\n syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(d) : "rcx", "r10", "r11", "memory");
  return number;
}
#elif NATIVE && LINUX && defined(__aarch64__)
enum { YIELD = 124, SET_AFFINITY = 122, GET_AFFINITY = 123, GET_CPU = 168, FUTEX = 98, SPINS = 20000 };
#define pause()
INLINE long system_call(long number, size_t a, size_t b, size_t c, size_t d) {
  __asm__ volatile("mov x8, %0\n mov x0, %1\n mov x1, %2\n mov x2, %3\n mov x3, %4\n svc #0\n mov %0, x0"
                   : "+r"(number) : "r"(a), "r"(b), "r"(c), "r"(d) : "x0", "x1", "x2", "x3", "x8", "memory");
  return number;
}
#else
enum { YIELD, SET_AFFINITY, GET_AFFINITY, GET_CPU, FUTEX, SPINS };
#define pause()
INLINE long system_call(long number, size_t a, size_t b, size_t c, size_t d) { return -1; }
#endif

INLINE long now(void) {
  long ticks = 0;
#if NATIVE && defined(__x86_64__)
  ticks = __builtin_ia32_rdtsc();
#elif NATIVE && defined(__aarch64__)
  __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
#endif
  return ticks;
}

// Ticks in about half a millisecond, which is less than Linux lets a busy program run.
INLINE long time_slice(void) {
  long ticks_a_second = 3000000000L;
#if NATIVE && defined(__aarch64__)
  __asm__("mrs %0, cntfrq_el0" : "=r"(ticks_a_second));
#endif
  return ticks_a_second / 2000;
}

#define yield() system_call(YIELD, 0, 0, 0, 0)
enum { FUTEX_WAIT, FUTEX_WAKE };

// Counts may wrap round.
INLINE bool has_reached(int count, uint wanted) { return (int)((uint)count - wanted) >= 0; }

// `advance_to` has no fence, and so may miss a sleeper who is just arriving. The nap's limit bounds what that costs.
INLINE void sleep_until(Shared counter, uint wanted) {
  const long nap[2] = {0, 1000000};  // seconds and nanoseconds
  atomic_inc(&counter->sleepers);
  for (int count; !has_reached(count = read_shared(&counter->count), wanted);)
    system_call(FUTEX, (size_t)&counter->count, FUTEX_WAIT, (uint)count, (size_t)nap);
  atomic_dec(&counter->sleepers);
}

// What a thread has spent its time on, in ticks of the processor's clock, and how it waits.
typedef struct {
  long copying, waiting, stalled;
  int spins;
  bool sleeps;
} Spent;

// After a short spin, it offers its core to others. That is quickest while they soon give it back, as other waiting
// threads do. Once one has kept it for a time slice, this thread sleeps through its later waits instead.
APART void stall(Shared counter, uint wanted, Spent *spent) {
  const long began = now();
  ROLLED for (long last = began; !has_reached(read_shared(&counter->count), wanted); last = now()) {
    if (spent->sleeps) sleep_until(counter, wanted);
    else yield();
    spent->sleeps |= now() - last > time_slice();
  }
  spent->stalled += now() - began;
}

INLINE void await(Shared counter, uint wanted, Spent *spent) {
  ROLLED for (int spins = spent->spins; !has_reached(read_shared(&counter->count), wanted); spins--) {
    if (spins > 0) pause();
    else stall(counter, wanted, spent);
  }
}

INLINE void advance_to(Shared counter, uint count) {
  write_shared(&counter->count, count);
  if (counter->sleepers) system_call(FUTEX, (size_t)&counter->count, FUTEX_WAKE, INT_MAX, 0);
}

// The team's counters, which are zero at launch: the roll, how many answered, and then two for each member.
#define ROLL(counters) (counters)
#define ANSWERED(counters) ((counters) + 1)
#define PROGRESS(counters, member) ((counters) + 2 + 2 * (member))
#define SEAT(counters, arrival) ((counters) + 3 + 2 * (arrival))

// `cores` gives each of Linux's processors its core, numbered so that near cores have near numbers.
#define PROCESSORS 1024
INLINE int current_core(global const int *cores) {
  uint processor = 0;
  system_call(GET_CPU, (size_t)&processor, 0, 0, 0);
  return cores[processor % PROCESSORS];
}

INLINE bool is_taken(Shared counters, int size, int core) {
  SCALAR for (int other = 0; other < size; other++)
    if (read_shared(&SEAT(counters, other)->count) && SEAT(counters, other)->core == core) return true;
  return false;
}

// Linux often wakes two members on one core, and takes many milliseconds to part them. A member that finds itself
// sharing steps aside, by briefly forbidding itself the team's cores. Nobody stays pinned.
INLINE void step_aside(Shared counters, int size, global const int *cores) {
  uint allowed[PROCESSORS / 32] = {0}, vacant[PROCESSORS / 32];
  if (system_call(GET_AFFINITY, 0, sizeof allowed, (size_t)allowed, 0) < 0) return;
  SCALAR for (int word = 0; word < PROCESSORS / 32; word++) {
    vacant[word] = allowed[word];
    SCALAR for (int bit = 0; bit < 32 && allowed[word] >> bit; bit++)
      if (is_taken(counters, size, cores[32 * word + bit])) vacant[word] &= ~(1u << bit);
  }
  if (system_call(SET_AFFINITY, 0, sizeof vacant, (size_t)vacant, 0) == 0)
    system_call(SET_AFFINITY, 0, sizeof allowed, (size_t)allowed, 0);
}

// Returns this work-group's number in the team, or -1 if the team is not whole.
// Members are numbered in the order of their cores. So each finds its weights in its cache from the last launch,
// and those who share weights share a socket.
APART int join(Shared counters, int size, global const int *cores) {
  const int arrival = atomic_inc(&ROLL(counters)->count);
  if (arrival >= CLOSED) return -1;
  if (is_taken(counters, size, current_core(cores))) step_aside(counters, size, cores);
  const int core = SEAT(counters, arrival)->core = current_core(cores);
  advance_to(SEAT(counters, arrival), 1);
  if (arrival == 0) {
    ROLLED for (int turn = 0; turn < PATIENCE && read_shared(&ROLL(counters)->count) < size; turn++) yield();
    advance_to(ANSWERED(counters), atomic_add(&ROLL(counters)->count, CLOSED));
  }
  ROLLED while (!read_shared(&ANSWERED(counters)->count)) yield();
  if (ANSWERED(counters)->count < size) return -1;
  int member = 0;
  SCALAR for (int other = 0; other < size; other++) {
    while (!read_shared(&SEAT(counters, other)->count)) yield();
    const int other_core = SEAT(counters, other)->core;
    member += other_core < core || (other_core == core && other < arrival);
  }
  return member;
}
