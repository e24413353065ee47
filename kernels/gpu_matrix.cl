// Reads and writes matrices a run at a time. A run is four neighbours in a row.
//
// Every Matrix is a constant (see gpu_layout.py), so all that does not apply to it is compiled away.

// An index has up to three digits, such as a pixel's column, row and image, each with a step in memory.
typedef struct {
  int count;
  int first;          // where the digits, or the table, start to count
  int inner, middle;  // how far the first two digits count; 0 for a plain stride
  offset steps[3];
  int table;   // if not 0, where a table of offsets starts, which replaces the digits
  int ragged;  // whether tiles reach past `count`
} Axis;

typedef struct {
  Axis rows, columns;
  int slots;  // none means no matrix
  offset slot_size;
  int aligned;  // whether each run is one aligned vector
} Matrix;

// A matrix at one step. These go separately, and by pointer: NVIDIA's compiler copies a struct through memory.
#define PLACED constant Matrix *m, global real *base, global const int *tables

INLINE global real *at_step(constant Matrix *m, global real *first_slot, int step) {
  return first_slot + (m->slots > 1 ? (offset)((uint)step % m->slots) * m->slot_size : 0);
}

// Indices are signed, so that the compiler may split a sum into a register and a constant.
INLINE offset offset_along(constant Axis *axis, global const int *tables, int index) {
  if (axis->table) return tables[axis->table + axis->first + min(index, axis->count - 1)];
  if (!axis->inner) return (offset)index * axis->steps[0];
  const uint lower = (uint)(axis->first + index) % axis->inner, upper = (uint)(axis->first + index) / axis->inner;
  return (offset)lower * axis->steps[0] + (offset)(upper % axis->middle) * axis->steps[1] +
         (offset)(upper / axis->middle) * axis->steps[2];
}

INLINE global real *entry(PLACED, int row, int column) {
  return base + offset_along(&m->columns, tables, column) + offset_along(&m->rows, tables, row);
}

// Whether number `lane` of a run lies within the matrix.
INLINE bool inside(constant Matrix *m, int row, int column, int lane) {
  const int last_column = m->columns.count % 4 ? column + lane : column;
  return (!m->rows.ragged || row < m->rows.count) && (!m->columns.ragged || last_column < m->columns.count);
}

INLINE real lane_of(real4 run, int lane) { return lane == 0 ? run.x : lane == 1 ? run.y : lane == 2 ? run.z : run.w; }

// Past the matrix's edge this reads something harmless instead. With no branch, many reads can be under way at once.
INLINE real4 read_run(PLACED, int row, int column) {
  const int last = m->columns.count - 1;
  if (m->rows.ragged) row = min(row, m->rows.count - 1);
  if (m->aligned) {
    if (m->columns.ragged) column = min(column, last / 4 * 4);
    return *(global const real4 *)entry(m, base, tables, row, column);
  }
  real lanes[4];
  REPEAT(i, 4) lanes[i] = *entry(m, base, tables, row, m->columns.ragged ? min(column + i, last) : column + i);
  return (real4)(lanes[0], lanes[1], lanes[2], lanes[3]);
}

INLINE void write_run(PLACED, int row, int column, const real *lanes) {
  if (m->aligned && inside(m, row, column, 3)) {
    *(global real4 *)entry(m, base, tables, row, column) = (real4)(lanes[0], lanes[1], lanes[2], lanes[3]);
  } else {
    REPEAT(i, 4) if (inside(m, row, column, i)) *entry(m, base, tables, row, column + i) = lanes[i];
  }
}

// Copies to local memory, with zeros past the matrix's edge.
// On NVIDIA's GPUs since Ampere, copies go on in the background until they are awaited.
#if ASYNC_COPIES
#define end_copies() __asm__ volatile("cp.async.commit_group;" : : : "memory")
#define await_copies(but) __asm__ volatile("cp.async.wait_group %0;" : : "n"(but) : "memory")

// The instruction reads only as many bytes as it is told, and fills the rest with zeros.
#define COPY_IF(wanted, size, to, from, bytes)                                                        \
  __asm__ volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." size ", %2; }"                \
                   : : "r"((uint)(size_t)(to)), "l"(from), "r"(bytes), "r"((int)(wanted)) : "memory")
#define WHOLE_RUN "cg.shared.global [%0], [%1], 16"
#define ONE_NUMBER "ca.shared.global [%0], [%1], 4"

// The entry some way on from another. In a loop, the compiler then works out the first of them only once.
INLINE global real *entry_past(PLACED, int row, int column, int down, int across) {
  const bool plain_rows = !m->rows.inner && !m->rows.table, plain_columns = !m->columns.inner && !m->columns.table;
  global real *first = entry(m, base, tables, plain_rows ? row : row + down, plain_columns ? column : column + across);
  __asm__("" : "+l"(first));
  return first + ((plain_rows ? down * m->rows.steps[0] : 0) + (plain_columns ? across * m->columns.steps[0] : 0));
}

INLINE void copy_run(PLACED, bool wanted, int row, int column, int down, int across, local real4 *to) {
  if (m->aligned) {
    const int filled = m->columns.count % 4 ? 4 * min(4, m->columns.count - column - across) : 16;
    const int bytes = inside(m, row + down, column + across, 0) ? filled : 0;
    COPY_IF(wanted, WHOLE_RUN, to, entry_past(m, base, tables, row, column, down, across), bytes);
  } else {
    REPEAT(i, 4) {
      const int bytes = inside(m, row + down, column + across, i) ? 4 : 0;
      global real *from = entry_past(m, base, tables, row, column + i, down, across);
      COPY_IF(wanted, ONE_NUMBER, (local real *)to + i, from, bytes);
    }
  }
}
#else
#define end_copies()
#define await_copies(but)

INLINE void copy_run(PLACED, bool wanted, int row, int column, int down, int across, local real4 *to) {
  if (!wanted) return;
  row += down, column += across;
  const real4 run = read_run(m, base, tables, row, column);
  real lanes[4];
  REPEAT(i, 4) lanes[i] = inside(m, row, column, i) ? lane_of(run, i) : 0;
  *to = (real4)(lanes[0], lanes[1], lanes[2], lanes[3]);
}
#endif
