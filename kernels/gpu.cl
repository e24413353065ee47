// What the routines of a GPU program share. The host writes the program for one list of operations
// (see gpu_source.py): a routine for each distinct shape, then a kernel that calls them stage by stage.
//
// A routine does one job, such as a tile of a matmul, with one work-group of GROUP items.

#if WIDE
typedef long offset;
#else
typedef int offset;
#endif
typedef JOIN(REAL, 4) real4;

#if ON_GPU
#define REPEAT(i, count) UNROLL for (int i = 0; i < (count); i++)
#define UNROLL_4 _Pragma("unroll 4")
#define SHARED static __attribute__((noinline))  // a routine with several callers
#else  // a CPU runs these kernels only to test them, and would spend most of its time compiling
#define REPEAT(i, count) _Pragma("nounroll") for (int i = 0; i < (count); i++)
#define UNROLL_4 ROLLED
#define SHARED INLINE
#endif
#define CEILING(count, size) (((count) + (size) - 1) / (size))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define sync_group() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// A routine asks afresh which item it is. Otherwise the compiler would work out every routine's addresses ahead of
// the loop over the steps, and run out of registers to keep them in.
INLINE uint this_item() {
  uint item = get_local_id(0);
#if NVIDIA
  __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(item));
#endif
  return item % GROUP;
}

// Gives each of `lanes` neighbouring items the sum, or the maximum, of their values. `lanes` is a power of two.
// It takes the first GROUP numbers of the room.
INLINE real across_lanes(bool adds, real value, int lanes, local real4 *room) {
  int joined = 1;
#if NVIDIA && !DOUBLE
  joined = min(lanes, WARP);
  REPEAT(round, 5) if (1 << round < joined) {
    real other;
    __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(1 << round));
    value = reduced(adds, value, other);
  }
#endif
  if (joined == lanes) return value;
  const int item = this_item();
  local real *shown = (local real *)room + item / lanes * lanes;
  shown[item % lanes] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  value = shown[0];
  for (int i = joined; i < lanes; i += joined) value = reduced(adds, value, shown[i]);
  barrier(CLK_LOCAL_MEM_FENCE);
  return value;
}

// After these come offsets that say where its matrices begin, so layers of one shape share a routine.
// The Memory is passed in pieces, since a struct would go by way of the stack.
#define ROUTINE_PARAMETERS                                                                                     \
  MEMORY_PARAMETERS, int first_position, int samples, int end_position, int batch, int byte_inputs,           \
      global real *scratch, local real4 *room, int step, uint job

#define ROUTINE_ARGUMENTS(step) MEMORY, scratch, room, step

// Whether a call's step is one of this launch's. With `ahead`, it does the next tick's work early.
// No macro here takes any number of arguments, since NVIDIA's driver 535 refuses those.
#define STEP_OF(lag, ahead) (tick + ahead - lag)
#define IS_DUE(lag, ahead)                                                \
  (tick + ahead >= launch.first_tick && tick + ahead < launch.end_tick && \
   STEP_OF(lag, ahead) >= launch.first_step && STEP_OF(lag, ahead) < launch.end_step)

// On a GPU, a launch's range of operations counts stages.
#define IN_LAUNCH(stage) (launch.first_op <= stage && stage < launch.end_op)
#define FOR_JOBS(count) for (uint job = team.member; job < count; job += team.size)
