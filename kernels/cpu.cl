// The CPU's one kernel. It walks a table of operations for many ticks, so a launch can cover
// everything that a rank does between two MPI calls: on one host, thousands of steps.

// The first REMEMBERED records decide how to skip zeros every RECHECK ticks. Any others decide at each.
#define RECHECK 16
#define REMEMBERED 1024

#define FOR_ENTRIES(across) for (int row = 0; row < op->rows; row++) for (int c = 0; c < op->columns; c += across)

INLINE void images(const int kind, const Memory *memory, global const Op *op, int step) {
  const int columns = kind == GATHER_IMAGES ? 1 : op->columns;
  const int down = op->picture.cells_down, across = op->picture.cells_across;
  for (int image = 0; image < op->rows; image++)
    for (int y = 0; y < down; y++)
      for (int x = 0; x < across; x++)
        for (int c = 0; c < columns; c += WIDTH) visit(kind, memory, op, step, image, y, x, c);
}

#if TENSORS
APART void whole_tensor_operation(global real *arena, global const Op *op) {
  const Rectangle all = {0, op->rows, 0, op->columns};
  tensor_operation(arena, op, all);
}
#endif

kernel void run(MEMORY_PARAMETERS, Launch launch, volatile global int *team_lines, global int *mail,
                global long *clock, global const Op *ops) {
  const Memory memory = {MEMORY};
  Team team;
  if (!join(&team, team_lines, get_global_size(0))) return;
  Spent spent = {0, 0};
  global const Op *first_op = ops + launch.first_op, *end_op = ops + launch.end_op;
  char joints[REMEMBERED];
  const long began = now();
  for (int tick = launch.first_tick; tick < launch.end_tick; tick++) {
#if SKIPS_ZEROS
    if ((tick - launch.first_tick) % RECHECK == 0)
      for (int i = 0; i < REMEMBERED; i++) joints[i] = UNDECIDED;
#endif
    for (global const Op *op = first_op; op < end_op; op++) {
      const int step = tick - op->lag;
      if (op->kind == BARRIER) {
        meet(&team);
      } else if (step >= launch.first_step && step < launch.end_step && (uint)op->thread % team.size == team.member) {
        switch (op->kind) {
          case MATMUL: matmul(&memory, op, step); break;
#if SKIPS_ZEROS
          case SPARSE: {
            char unknown = UNDECIDED, *joint = op - first_op < REMEMBERED ? joints + (op - first_op) : &unknown;
            if (*joint) op += sparse_matmuls(&memory, op, step, joint);
            break;
          }
#endif
#if BF16
          case PAIR_DOWN: pair_down(&memory, op, step); break;
          case PAIR_ALONG: pair_along(&memory, op, step); break;
#endif
          case GATHER: gather(&memory, op, step); break;
          case GATHER_TURNED: gather_turned(&memory, op, step); break;
          case SCORE: score(&memory, op, step); break;
          case COMBINE: combine(&memory, op, step); break;
          case DROPOUT: FOR_ENTRIES(WIDTH) drop(&memory, op, step, row, c); break;
          case PERMUTE: FOR_ENTRIES(1) permute(&memory, op, step, row, c); break;
          case GATHER_IMAGES: images(GATHER_IMAGES, &memory, op, step); break;
          case POOL: images(POOL, &memory, op, step); break;
          case UNPOOL: images(UNPOOL, &memory, op, step); break;
          case ADD_WINNERS: add_winners(&memory, op, step); break;
          case SETTLE: settle(&memory, op, step); break;
          case TRANSPOSE:
            transpose(locate(&memory, op->a, step), op->a.stride, locate(&memory, op->out, step), op->out.stride,
                      op->rows, op->columns);
            break;
          case SEND:
          case RECEIVE: exchange(&memory, op, step, mail, &spent); break;
#if TENSORS
          default: whole_tensor_operation(arena, op);
#endif
        }
      }
    }
  }
  if (team.member == 0) clock[0] += now() - began, clock[1] += spent.copying, clock[2] += spent.waiting;
}
