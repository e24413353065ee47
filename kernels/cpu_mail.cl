// Messages between ranks on one host, through an MPI shared-memory window, without leaving the kernel.
//
// A ring has one writer and some readers. It starts with a counter for each, of the messages that they
// have put in or taken out.

typedef struct {
  long copying, waiting;  // ticks of the processor's clock
} Spent;

INLINE long now(void) {
  long ticks = 0;
#if NATIVE && defined(__x86_64__)
  ticks = __builtin_ia32_rdtsc();
#elif NATIVE && defined(__aarch64__)
  __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
#endif
  return ticks;
}

static void exchange(const Memory *memory, RECORD(Exchange) op, int step, global int *mail, Spent *spent) {
  const bool sends = op->party == 0;
  volatile global int *counters = mail + op->counters, *own = counters + op->party * LINE_INTS;
  const uint count = *own, slots = op->slots;  // unsigned, so that the counters may wrap round

  const long began = now();
  int spins = op->crowded ? SPINS : 0;  // ranks that share a core give way at once
  if (sends) {
    for (int reader = 1; reader <= op->readers; reader++)
      while (count - (uint)read_shared(counters + reader * LINE_INTS) >= slots) idle(spins++);
  } else {
    while ((uint)read_shared(counters) == count) idle(spins++);
  }
  const long ready = now();

  global real *place = locate(memory, op->place, step);
  global real *message = (global real *)(mail + op->messages) + (count & (slots - 1)) * op->size;
  global real *from = sends ? place : message, *to = sends ? message : place;
  for (long i = 0, end = op->size; i < end; i += WIDTH) store(to + i, load(from + i));
  write_shared(own, count + 1);
  spent->waiting += ready - began;
  spent->copying += now() - ready;
}
