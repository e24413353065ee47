// The CPU's one kernel. Each thread walks its list of records for many ticks, so a launch can cover
// everything that a rank does between two MPI calls: on one host, thousands of steps.

// The first REMEMBERED entries decide how to skip zeros every RECHECK ticks. Any others decide at each.
#define RECHECK 16
#define REMEMBERED 1024

#define FOR_ENTRIES(across) for (int row = 0; row < op->rows; row++) for (int c = 0; c < op->columns; c += across)
#define FOR_CELLS                                      \
  for (int image = 0; image < op->images; image++)     \
    for (int y = 0; y < op->picture.cells_down; y++) \
      for (int x = 0; x < op->picture.cells_across; x++)
#define POOLING(read, write)                                \
  FOR_CELLS for (int c = 0; c < op->channels; c += WIDTH) { \
    Winner winner;                                          \
    read(memory, op, step, image, y, x, c, &winner);        \
    write(memory, op, step, image, y, x, c, &winner);       \
  }
#define ALL (Rectangle){0, op->rows, 0, op->columns}
#define DO(Kind, ...)                         \
  {                                           \
    RECORD(Kind) op = RECORD_OF(Kind, entry); \
    __VA_ARGS__;                              \
    break;                                    \
  }

APART void tensor_operation(const Memory *memory, global const Entry *entry, int step) {
  switch (entry->kind) {
    case ELEMENTWISE: DO(Elementwise, elementwise(memory, op, step, ALL))
#if TENSORS
    case ATTENTION: DO(Attention, attention(memory, op, step))
    case REDUCE: DO(Reduce, reduce(memory, op, step, ALL))
    case TAKE: DO(Take, take(memory, op, step, ALL))
    case SCATTER_ADD: DO(ScatterAdd, scatter_add(memory, op, step, ALL))
#endif
  }
}

#if IMAGES
APART void frame_images(const Memory *memory, RECORD(Pool) op, int step) {
  const Picture p = op->picture;
  const long channels = op->channels, stride = op->sums.stride, out_stride = op->out.stride * p.step_across;
  global const real *source = locate(memory, op->sums, step);
  ROLLED for (long image = 0; image < op->images; image++)
    ROLLED for (int y = 0; y < p.height; y++) {
      global real *out = row_of(memory, op->out, step, framed(p, image, y, 0));
      ROLLED for (int x = 0; x < p.width; x++, source += stride, out += out_stride)
        ROLLED for (long c = 0; c < channels; c += WIDTH) store(out + c, load(source + c));
    }
}
#endif

INLINE void run_entry(const Memory *memory, global const Entry *entry, int step, global int *mail, Spent *spent) {
  switch (entry->kind) {
    case MATMUL: DO(Matmul, matmul(memory, op, step))
#if BF16
    case PAIR: DO(Pair, op->down ? pair_down(memory, op, step) : pair_along(memory, op, step))
#endif
    case GATHER: DO(Gather, op->turned ? gather_turned(memory, op, step) : gather(memory, op, step))
    case SCORE: DO(Score, score(memory, op, step))
    case GATHER_IMAGES: DO(GatherImages, FOR_CELLS gather_pixel(memory, op, step, image, y, x))
    case DROPOUT: DO(Dropout, FOR_ENTRIES(WIDTH) drop(memory, op, step, row, c))
#if IMAGES
    case PERMUTE: DO(Permute, FOR_ENTRIES(1) permute(memory, op, step, row, c))
    case POOL: DO(Pool, if (op->only_frames) frame_images(memory, op, step); else POOLING(find_winner, store_winner))
    case UNPOOL: DO(Unpool, POOLING(recall_winner, reward_winner))
    case ADD_WINNERS: DO(AddWinners, add_winners(memory, op, step))
    case SPREAD_WINNERS: DO(SpreadWinners, spread_winners(memory, op, step))
    case WINOGRAD_WEIGHTS: DO(WinogradWeights, winograd_weights(memory, op, step))
    case WINOGRAD: DO(Winograd, winograd(memory, op, step))
    case WINOGRAD_GRADIENT: DO(WinogradGradient, winograd_gradient(memory, op, step))
    case WINOGRAD_TOTALS: DO(WinogradTotals, winograd_totals(memory, op, step))
    case FINISH_WINNERS: DO(FinishWinners, finish_winners(memory, op, step))
#endif
    case TRANSPOSE:
      DO(Transpose, transpose(locate(memory, op->source, step), op->source.stride, locate(memory, op->out, step),
                              op->out.stride, op->rows, op->columns))
    case EXCHANGE: DO(Exchange, exchange(memory, op, step, mail, spent))
    default: tensor_operation(memory, entry, step);
  }
}

// A thread's progress is the number of the last task that it has finished. Each tick has `tasks` more numbers.
INLINE void wait_for_tasks(const Memory *memory, RECORD(Wait) op, Shared counters, uint earlier_tasks,
                           Spent *spent) {
  global const int *pairs = memory->tables + op->pairs;
  ROLLED for (int i = 0; i < op->threads; i++)
    await(PROGRESS(counters, pairs[2 * i]), earlier_tasks + pairs[2 * i + 1], spent);
}

APART void work(Memory memory, Launch launch, Shared counters, int member, global int *mail, global long *clock,
                global const Entry *table) {
  RECORD(Worklist) list = RECORD_OF(Worklist, table + launch.first_op + member);
  global const Entry *first = table + launch.first_op + list->first, *end = first + list->length;
  Spent spent = {.spins = SPINS};
  char joints[REMEMBERED];
  const long began = now();
  uint earlier_tasks = 0;
  ROLLED for (int tick = launch.first_tick; tick < launch.end_tick; tick++, earlier_tasks += list->tasks) {
#if SKIPS_ZEROS
    if ((tick - launch.first_tick) % RECHECK == 0)
      for (int i = 0; i < REMEMBERED; i++) joints[i] = UNDECIDED;
#endif
    ROLLED for (global const Entry *entry = first; entry < end; entry++) {
      const int step = tick - entry->lag;
      if (entry->kind == WAIT) {
        wait_for_tasks(&memory, RECORD_OF(Wait, entry), counters, earlier_tasks, &spent);
      } else if (entry->kind == DONE) {
        advance_to(PROGRESS(counters, member), earlier_tasks + RECORD_OF(Done, entry)->task);
      } else if (step < launch.first_step || step >= launch.end_step) {
        continue;
#if SKIPS_ZEROS
      } else if (entry->kind == SPARSE) {
        char unknown = UNDECIDED, *joint = entry - first < REMEMBERED ? joints + (entry - first) : &unknown;
        if (*joint) entry += sparse_matmuls(&memory, entry, step, joint);
#endif
      } else {
        run_entry(&memory, entry, step, mail, &spent);
      }
    }
  }
  PROGRESS(counters, member)->stalled = 100 * spent.stalled / max(now() - began, 1L);
  if (member == 0) clock[0] += now() - began, clock[1] += spent.copying, clock[2] += spent.waiting;
}

kernel void run(MEMORY_PARAMETERS, Launch launch, volatile global int *team, global int *mail, global long *clock,
                global const Entry *table, global const int *cores) {
  const Memory memory = {MEMORY};
  const int member = get_global_size(0) == 1 ? 0 : join((Shared)team, get_global_size(0), cores);
  if (member >= 0) work(memory, launch, (Shared)team, member, mail, clock, table);
}
