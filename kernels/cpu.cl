// The CPU's one kernel. It walks a table of records for many ticks, so a launch can cover
// everything that a rank does between two MPI calls: on one host, thousands of steps.

// The first REMEMBERED lines decide how to skip zeros every RECHECK ticks. Any others decide at each.
#define RECHECK 16
#define REMEMBERED 1024

#define FOR_ENTRIES(across) for (int row = 0; row < op->rows; row++) for (int c = 0; c < op->columns; c += across)
#define FOR_CELLS                                      \
  for (int image = 0; image < op->images; image++)     \
    for (int y = 0; y < op->picture.cells_down; y++) \
      for (int x = 0; x < op->picture.cells_across; x++)
#define FOR_CHANNELS for (int c = 0; c < op->channels; c += WIDTH)
#define ALL (Rectangle){0, op->rows, 0, op->columns}
#define DO(Kind, ...)                         \
  {                                           \
    RECORD(Kind) op = RECORD_OF(Kind, line); \
    __VA_ARGS__;                              \
    break;                                    \
  }

APART void tensor_operation(const Memory *memory, global const Line *line, int step) {
  switch (line->kind) {
    case ELEMENTWISE: DO(Elementwise, elementwise(memory, op, step, ALL))
#if TENSORS
    case REDUCE: DO(Reduce, reduce(memory, op, step, ALL))
    case TAKE: DO(Take, take(memory, op, step, ALL))
    case SCATTER_ADD: DO(ScatterAdd, scatter_add(memory, op, step, ALL))
#endif
  }
}

INLINE void run_line(const Memory *memory, global const Line *line, int step, global int *mail, Spent *spent) {
  switch (line->kind) {
    case MATMUL: DO(Matmul, matmul(memory, op, step))
#if BF16
    case PAIR: DO(Pair, op->down ? pair_down(memory, op, step) : pair_along(memory, op, step))
#endif
    case GATHER: DO(Gather, op->turned ? gather_turned(memory, op, step) : gather(memory, op, step))
    case SCORE: DO(Score, score(memory, op, step))
    case DROPOUT: DO(Dropout, FOR_ENTRIES(WIDTH) drop(memory, op, step, row, c))
    case PERMUTE: DO(Permute, FOR_ENTRIES(1) permute(memory, op, step, row, c))
    case GATHER_IMAGES: DO(GatherImages, FOR_CELLS gather_pixel(memory, op, step, image, y, x))
    case POOL: DO(Pool, FOR_CELLS FOR_CHANNELS pool_cell(memory, op, step, image, y, x, c))
    case UNPOOL: DO(Unpool, FOR_CELLS FOR_CHANNELS unpool_cell(memory, op, step, image, y, x, c))
    case ADD_WINNERS: DO(AddWinners, add_winners(memory, op, step))
    case FINISH_WINNERS: DO(FinishWinners, finish_winners(memory, op, step))
    case TRANSPOSE:
      DO(Transpose, transpose(locate(memory, op->source, step), op->source.stride, locate(memory, op->out, step),
                              op->out.stride, op->rows, op->columns))
    case EXCHANGE: DO(Exchange, exchange(memory, op, step, mail, spent))
    default: tensor_operation(memory, line, step);
  }
}

kernel void run(MEMORY_PARAMETERS, Launch launch, volatile global int *team_lines, global int *mail,
                global long *clock, global const Line *table) {
  const Memory memory = {MEMORY};
  Team team;
  if (!join(&team, team_lines, get_global_size(0))) return;
  Spent spent = {0, 0};
  global const Line *first = table + launch.first_op, *end = table + launch.end_op;
  char joints[REMEMBERED];
  const long began = now();
  for (int tick = launch.first_tick; tick < launch.end_tick; tick++) {
#if SKIPS_ZEROS
    if ((tick - launch.first_tick) % RECHECK == 0)
      for (int i = 0; i < REMEMBERED; i++) joints[i] = UNDECIDED;
#endif
    for (global const Line *line = first; line < end; line++) {
      const int step = tick - line->lag;
      if (line->kind == BARRIER) {
        meet(&team);
      } else if (step < launch.first_step || step >= launch.end_step || (uint)line->thread % team.size != team.member) {
        continue;
#if SKIPS_ZEROS
      } else if (line->kind == SPARSE) {
        char unknown = UNDECIDED, *joint = line - first < REMEMBERED ? joints + (line - first) : &unknown;
        if (*joint) line += sparse_matmuls(&memory, line, step, joint);
#endif
      } else {
        run_line(&memory, line, step, mail, &spent);
      }
    }
  }
  if (team.member == 0) clock[0] += now() - began, clock[1] += spent.copying, clock[2] += spent.waiting;
}
