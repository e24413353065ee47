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

// Copies to local memory, with zeros past the matrix's edge. Each macro reads only the bytes that it is told to.
// On NVIDIA's GPUs since Ampere, copies go on in the background until they are awaited.
#if ASYNC_COPIES
#define end_copies() __asm__ volatile("cp.async.commit_group;" : : : "memory")
#define await_copies(but) __asm__ volatile("cp.async.wait_group %0;" : : "n"(but) : "memory")
#define COPY_IF(wanted, how, to, from, bytes)                                          \
  __asm__ volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." how ", %2; }" \
                   : : "r"((uint)(size_t)(to)), "l"(from), "r"(bytes), "r"((int)(wanted)) : "memory")
#define copy_vector_if(wanted, to, from, bytes) COPY_IF(wanted, "cg.shared.global [%0], [%1], 16", to, from, bytes)
#define copy_number_if(wanted, to, from, bytes) COPY_IF(wanted, "ca.shared.global [%0], [%1], 4", to, from, bytes)
#define keep_apart(address) __asm__("" : "+l"(address))
#else
#define end_copies()
#define await_copies(but)
#define keep_apart(address)

INLINE void copy_vector_if(bool wanted, local real4 *to, global const real *from, int bytes) {
  if (!wanted) return;
  const real4 run = bytes ? *(global const real4 *)from : (real4)0;
  const int count = bytes / sizeof(real);
  *to = (real4)(run.x, count > 1 ? run.y : 0, count > 2 ? run.z : 0, count > 3 ? run.w : 0);
}

INLINE void copy_number_if(bool wanted, local real *to, global const real *from, int bytes) {
  if (wanted) *to = bytes ? *from : 0;
}
#endif

// The entry some way on from another. In a loop, the compiler then works out the first of them only once.
INLINE global real *entry_past(PLACED, int row, int column, int down, int across) {
  const bool plain_rows = !m->rows.inner && !m->rows.table, plain_columns = !m->columns.inner && !m->columns.table;
  global real *first = entry(m, base, tables, plain_rows ? row : row + down, plain_columns ? column : column + across);
  keep_apart(first);
  return first + ((plain_rows ? down * m->rows.steps[0] : 0) + (plain_columns ? across * m->columns.steps[0] : 0));
}

INLINE void copy_run(PLACED, bool wanted, int row, int column, int down, int across, local real4 *to) {
  const int size = sizeof(real);
  if (m->aligned) {
    const int filled = m->columns.count % 4 ? size * min(4, m->columns.count - column - across) : size * 4;
    const int bytes = inside(m, row + down, column + across, 0) ? filled : 0;
    copy_vector_if(wanted, to, entry_past(m, base, tables, row, column, down, across), bytes);
  } else {
    REPEAT(i, 4) {
      const int bytes = inside(m, row + down, column + across, i) ? size : 0;
      global real *from = entry_past(m, base, tables, row, column + i, down, across);
      copy_number_if(wanted, (local real *)to + i, from, bytes);
    }
  }
}
