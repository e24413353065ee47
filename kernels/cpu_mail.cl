// Messages between ranks on one host, through an MPI shared-memory window, without leaving the kernel.
//
// A ring has one writer and some readers. It starts with a counter for each, of the messages that they
// have put in or taken out.

// With more ranks on a core, a yield mostly finds another that is waiting. On 2 cores, sleeping took a quarter less
// time with 15 ranks, and four times as long with 4.
#define YIELDING_RANKS 5

static void exchange(const Memory *memory, RECORD(Exchange) op, int step, global int *mail, Spent *spent) {
  const bool sends = op->party == 0;
  const Shared counters = (Shared)(mail + op->counters), own = counters + op->party;
  const uint count = own->count, slots = op->slots;

  const long began = now();
  if (op->ranks_a_core > 1) spent->spins = 0;  // ranks that share a core give way at once
  if (op->ranks_a_core > YIELDING_RANKS) spent->sleeps = true;
  ROLLED for (int reader = 1; sends && reader <= op->readers; reader++) await(counters + reader, count + 1 - slots, spent);
  if (!sends) await(counters, count + 1, spent);
  const long ready = now();

  global real *place = locate(memory, op->place, step);
  global real *message = (global real *)(mail + op->messages) + (count & (slots - 1)) * op->size;
  global real *from = sends ? place : message, *to = sends ? message : place;
  for (long i = 0, end = op->size; i < end; i += WIDTH) store(to + i, load(from + i));
  advance_to(own, count + 1);
  spent->waiting += ready - began;
  spent->copying += now() - ready;
}
