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
#define SHARED static __attribute__((noinline))  // a routine with several callers
#else  // a CPU runs these kernels only to test them, and would spend most of its time compiling
#define REPEAT(i, count) _Pragma("nounroll") for (int i = 0; i < (count); i++)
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

// The offsets say where an operation's matrices begin, so layers of one shape share a routine.
// The Memory is passed in pieces, since a struct would go by way of the stack.
#define ROUTINE_PARAMETERS                                                                                     \
  MEMORY_PARAMETERS, int first_position, int samples, int end_position, int batch, int byte_inputs,           \
      global real *scratch, local real4 *room, int step, uint job, offset out_at, offset a_at, offset b_at, \
      offset start_at, offset side_at

// Calls a routine if its step is one of this launch's. With `ahead`, it does the next tick's work early.
#define CALL(routine, lag, ahead, job, ...)                                           \
  if (tick + ahead >= launch.first_tick && tick + ahead < launch.end_tick &&          \
      tick + ahead - lag >= launch.first_step && tick + ahead - lag < launch.end_step) \
  routine(MEMORY, scratch, room, tick + ahead - lag, job, __VA_ARGS__)

// On a GPU, a launch's range of operations counts stages.
#define IN_LAUNCH(stage) (launch.first_op <= stage && stage < launch.end_op)
#define FOR_JOBS(count) for (uint job = team.member; job < count; job += team.size)
